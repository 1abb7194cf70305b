//! Reading incidents back: from each master's records, in `recorded`, and joined over several masters, in `merged`.

mod account;
mod by_name;
mod merged;
mod recorded;
mod surroundings;

pub use self::merged::{known_since, reports};
