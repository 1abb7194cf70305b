//! Reading incidents back: from each master's records, in `recorded`, and joined over several masters, in `merged`.

mod merged;
mod recorded;
#[cfg(test)]
mod tests;

pub use self::merged::reports;
