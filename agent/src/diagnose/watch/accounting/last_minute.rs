//! Figures that forget what is older than a minute.

use std::collections::VecDeque;

use crate::model::{Moment, Recent};

const SLOT_SECONDS: u64 = 5;
const SLOTS: u64 = 12;

/// Each slot that had something, with its number, oldest first.
#[derive(Debug, Default)]
pub struct LastMinute(VecDeque<(u64, Recent)>);

fn slot(at: Moment) -> u64 {
    at.0.as_secs() / SLOT_SECONDS
}

impl LastMinute {
    pub fn add(&mut self, more: &Recent, at: Moment) {
        match self.0.back_mut() {
            Some((latest, figures)) if *latest >= slot(at) => figures.add(more),
            _ => {
                self.0.retain(|(number, _)| number + SLOTS > slot(at));
                self.0.push_back((slot(at), *more));
            }
        }
    }

    pub fn total(&self, now: Moment) -> Recent {
        let mut total = Recent::default();
        self.0.iter().filter(|(number, _)| number + SLOTS > slot(now)).for_each(|(_, figures)| total.add(figures));
        total
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::model::Times;

    #[test]
    fn a_slow_answer_is_forgotten_after_a_minute() {
        let (mut minute, at) = (LastMinute::default(), |seconds| Moment(Duration::from_secs(seconds)));
        let answer = |ms| Recent { calls: 1, answers: Times::one(Duration::from_millis(ms)), ..Recent::default() };
        minute.add(&answer(900), at(100));
        minute.add(&answer(100), at(130));
        let figures = |seconds| {
            let Recent { calls, answers, .. } = minute.total(at(seconds));
            (calls, answers.mean().map(|mean| mean.as_millis()), answers.longest_us / 1000)
        };
        assert_eq!(
            [figures(159), figures(160), figures(190)],
            [(2, Some(500), 900), (1, Some(100), 100), (0, None, 0)]
        );
    }
}
