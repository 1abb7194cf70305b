//! hookwatch against the real thing. Each scenario stages an incident, makes the call, and
//! expects the verdict. Those in `kernel` and `placement` need no Kubernetes, and also run in the guests.

mod aggregated;
mod alerts;
mod call_probes;
mod calls;
mod certificates;
mod check;
mod check_against_calls;
mod distributions;
mod false_alarms;
mod files;
mod healthy;
mod incidents;
mod kernel;
mod live_view;
mod monitoring;
mod names;
mod networks;
mod only_what_was_seen;
mod open_connections;
mod outages;
mod own_webhooks;
mod placement;
mod pods;
mod probing;
mod real_cluster;
mod remote_check;
mod resilience;
mod responders;
mod risks;
mod safety;
mod shipping;
mod staged;
mod trace;
mod tunnels;
