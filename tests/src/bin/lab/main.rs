//! The lab's own programs. `cargo xtask` runs them, but for the webhook and the dialer, which the lab runs.

mod bench;
mod demo;
mod dialer;
mod picture;
mod record;
mod samples;
mod soak;
mod webhook;

fn main() {
    let arguments: Vec<String> =
        std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into()).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    hookwatch_lab::cluster::keep_all_metrics();
    match arguments[..] {
        ["demo"] => demo::run(),
        ["picture"] => picture::take(),
        ["samples"] => samples::take(),
        ["record"] => record::run(),
        ["bench", ref parts @ ..] => bench::run(parts),
        ["soak", "healthy", minutes] => soak::healthy(minutes.parse().unwrap()),
        ["soak", "churn", minutes] => soak::churn(minutes.parse().unwrap()),
        ["soak", "faults", minutes] => soak::faults(minutes.parse().unwrap()),
        ["webhook", ip, port, certificate, version, tickets] => {
            webhook::serve((ip, port.parse().unwrap()), certificate, version, tickets == "true")
        }
        ["dialer", ..] => dialer::obey(),
        _ => panic!("run this through `cargo xtask`"),
    }
}
