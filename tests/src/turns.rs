//! How many scenarios run at once.
//!
//! Most of them mostly wait, so one for each core would leave the machine idle. With too many, their programs get so
//! little CPU that calls really time out. Two for each core may always run. A further one starts only while CPU is to spare.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

const ALWAYS_FOR_EACH_CORE: usize = 2;
/// Another scenario starts if so much of a core has gone unused for [`MEASURED_OVER`].
const ENOUGH_TO_SPARE: f64 = 0.5;
const MEASURED_OVER: Duration = Duration::from_millis(500);
/// The unit of /proc/stat.
const TICK: Duration = Duration::from_millis(10);

static RUNNING: AtomicUsize = AtomicUsize::new(0);
static FIRST_IN_LINE: Mutex<()> = Mutex::new(());

thread_local! {
    static TURN: Turn = Turn::take();
}

/// Waits for the scenario's turn, unless it has it. That lasts as long as its thread.
pub(crate) fn await_turn() {
    // Each scenario has a thread that is named after it. The threads that it starts have no name.
    if std::thread::current().name().is_some() {
        TURN.with(|_| ());
    }
}

struct Turn;

impl Turn {
    fn take() -> Self {
        let _first_in_line = FIRST_IN_LINE.lock().unwrap();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        while RUNNING.load(Relaxed) >= cores * ALWAYS_FOR_EACH_CORE {
            if cores as f64 - measure_busy_cores() >= ENOUGH_TO_SPARE {
                break;
            }
        }
        RUNNING.fetch_add(1, Relaxed);
        Self
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        RUNNING.fetch_sub(1, Relaxed);
    }
}

/// It counts the busy cores and not the idle ones, since a container may use only some of its host's.
fn measure_busy_cores() -> f64 {
    let (began, before) = (Instant::now(), busy_ticks());
    std::thread::sleep(MEASURED_OVER);
    busy_ticks().saturating_sub(before) as f64 * TICK.div_duration_f64(began.elapsed())
}

fn busy_ticks() -> u64 {
    let all_cores = std::fs::read_to_string("/proc/stat").unwrap();
    let ticks = Vec::from_iter(all_cores.split_whitespace().skip(1).map_while(|ticks| ticks.parse::<u64>().ok()));
    let [user, nice, system, _idle, _iowait, irq, softirq, steal, ..] = ticks[..] else {
        panic!("/proc/stat begins with {ticks:?}");
    };
    user + nice + system + irq + softirq + steal
}
