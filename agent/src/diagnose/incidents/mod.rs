//! Reading incidents back: from each master's records, in `recorded`, and joined over several masters, in `merged`.

mod merged;
mod recorded;

pub use self::merged::reports;
