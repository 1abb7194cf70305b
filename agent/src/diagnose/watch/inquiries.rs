//! The targets that fail now: when each one's dossier is read, and when its root cause is news.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{diagnose::targets::Target, model::*};

/// A dossier is read again this soon after its target has changed, since Events and logs follow the change.
const AFTER_A_CHANGE: Duration = Duration::from_millis(1500);
/// With no change, the pause between two readings doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A reason that comes back is announced again only after this long.
const REPEAT_AFTER: Duration = Duration::from_secs(60);
const MOST_REMEMBERED: usize = 16;

#[derive(Debug)]
struct Inquiry {
    began: WallTime,
    dossier: Arc<Dossier>,
    /// What the target was like, and what was asked, when it was last read.
    read_for: Option<(Arc<Target>, Concern)>,
    last_read: Moment,
    pause: Duration,
    is_being_read: bool,
    /// The latest is last.
    announced: Vec<(RootCause, Moment)>,
}

/// By the target's name.
#[derive(Debug, Default)]
pub struct Inquiries(BTreeMap<Arc<str>, Inquiry>);

impl Inquiries {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// With when the target began to fail.
    pub fn dossier(&self, target: &str) -> Option<(&Dossier, WallTime)> {
        self.0.get(target).map(|inquiry| (&*inquiry.dossier, inquiry.began))
    }

    pub fn retain(&mut self, still_fails: impl Fn(&str) -> bool) {
        self.0.retain(|target, _| still_fails(target));
    }

    /// For a target that fails. Says whether its dossier is to be read now.
    pub fn is_due(&mut self, target: &Arc<Target>, concern: Concern, began: WallTime, now: Moment) -> bool {
        let inquiry = self.0.entry(target.name.clone()).or_insert_with(|| Inquiry {
            began,
            dossier: Arc::default(),
            read_for: None,
            last_read: Moment::default(),
            pause: Duration::ZERO,
            is_being_read: false,
            announced: Vec::new(),
        });
        let is_as_before =
            |(earlier, asked): &(Arc<Target>, Concern)| *asked == concern && earlier.is_in_the_same_state_as(target);
        let has_changed = !inquiry.read_for.as_ref().is_some_and(is_as_before);
        let pause = if has_changed { inquiry.pause.min(AFTER_A_CHANGE) } else { inquiry.pause };
        if inquiry.is_being_read || now.since(inquiry.last_read) < pause {
            return false;
        }
        inquiry.pause = if has_changed { AFTER_A_CHANGE } else { (pause * 2).min(LONGEST_PAUSE) };
        (inquiry.read_for, inquiry.last_read, inquiry.is_being_read) = (Some((target.clone(), concern)), now, true);
        true
    }

    pub fn take(&mut self, target: &str, dossier: Dossier) {
        if let Some(inquiry) = self.0.get_mut(target) {
            inquiry.dossier = dossier.completed_by(&inquiry.dossier).into();
            inquiry.is_being_read = false;
        }
    }

    /// Whether a root cause is to be announced: it is another one, or has more facts than when it last was.
    pub fn is_news(&mut self, target: &str, found: &RootCause, now: Moment) -> bool {
        let Some(Inquiry { announced, .. }) = self.0.get_mut(target) else { return false };
        let earlier = announced.iter().position(|(known, _)| known.is_the_same_as(found));
        let is_news = earlier.is_none_or(|index| {
            let (known, at) = &announced[index];
            let has_come_back = index + 1 < announced.len() && now.since(*at) >= REPEAT_AFTER;
            has_come_back || found.facts.len() > known.facts.len() || found.certainty < known.certainty
        });
        // Pods that are replaced again and again must not fill the journal.
        let is_too_often =
            announced.len() >= MOST_REMEMBERED && announced.last().is_some_and(|(_, at)| now.since(*at) < REPEAT_AFTER);
        if is_news && !is_too_often {
            announced.retain(|(known, _)| !known.is_the_same_as(found));
            announced.drain(..(announced.len() + 1).saturating_sub(MOST_REMEMBERED));
            announced.push((found.clone(), now));
        }
        is_news && !is_too_often
    }
}
