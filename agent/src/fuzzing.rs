//! Every parser written here, behind one kind of entry point. The property tests below and the
//! targets in `fuzz/` feed them bytes; none may panic, hang or let a secret through.

use std::time::Duration;

use hookwatch_common::{CallHeader, SHORT_TEXT};
use serde_json::{Value, json};
use strum::VariantArray;

use crate::{
    diagnose::{
        causes::{Verdict, proxy},
        root_causes::{self, Background},
        targets::Target,
    },
    model::{
        CacheFreshness, Cause, Cluster, Dossier, Log, Moment, NodeRecords, Part, Pid, Plan, Record, ServiceName, Trust,
        WallTime, Webhook, WebhookAddress, WebhookKind, WebhookName, one_label,
    },
    observe::{
        bpf::decode::Decoder,
        calls::{
            assembler::{Assembler, CallReports},
            executable,
            executable::WantedSymbol,
            record::{self, FunctionEntry},
        },
        cluster::{dossier::logs, objects::Object, relay_reply, test_calls::reply},
        profile,
    },
    report::{
        digest::Digest,
        incidents,
        terminal::{Format, Palette},
        text,
    },
    state::journal,
};

/// Configuration files.
pub fn files(bytes: &[u8]) {
    if let Err(fault) = Plan::default().add_file("fuzzed", bytes) {
        assert!(!fault.cause.contains("TOP-SECRET"), "{fault}");
    }
}

/// A process's arguments, environment and the files that they name.
pub fn process(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let words: Vec<_> = text.split_whitespace().map(String::from).collect();
    for name in ["kube-apiserver", "k3s"] {
        let profile =
            profile::of_process(name, &words, &words, &profile::Surroundings::of_files(&|_| Some(bytes.to_vec())));
        assert!(profile.service_ranges.len() <= 16 && profile.proxy.is_none_or(|proxy| !proxy.address.contains('@')));
    }
    proxy::exempt(&text, words.first().map_or("", String::as_str), 443);
}

/// The journal, and what `tail` and `incidents` make of it.
pub fn journal(bytes: &[u8]) {
    let records =
        Vec::from_iter(journal::lines(bytes).filter_map(|line| serde_json::from_str::<Record>(&line.json).ok()));
    let mut digest = Digest::new(Palette::PLAIN);
    let mut shown = String::from_iter(
        records.iter().map(|record| text::event(record, text::Detail::All, Palette::PLAIN) + &digest.text(record)),
    );
    for format in [Format::Text, Format::Markdown, Format::Json] {
        let node = NodeRecords { records: records.iter().map(Into::into).collect(), ..NodeRecords::default() };
        let reports = crate::diagnose::incidents::reports(vec![node], None, WallTime::default());
        shown.extend(incidents::render(reports, (None, None), format, Palette::PLAIN));
    }
    assert!(!shown.contains(|c: char| c.is_control() && c != '\n'));
}

/// The BPF programs' records.
pub fn kernel(bytes: &[u8]) {
    Decoder { jiffy: Duration::from_millis(10), drop_reasons: Default::default() }.decode(bytes);
}

/// The apiserver's executable.
pub fn executable(bytes: &[u8]) {
    if let Ok(found) = executable::read(
        std::io::Cursor::new(bytes),
        &[WantedSymbol::Function("a.first"), WantedSymbol::Leaf("a.second"), WantedSymbol::Address("start")],
    ) {
        assert!(found.functions.iter().flatten().all(|place| place.file_offset < bytes.len() as u64));
    }
}

/// What the uprobes copy from the apiserver's memory.
pub fn calls(bytes: &[u8]) {
    crate::observe::certificate_dates::of_served(bytes);
    let (mut assembler, mut reports) = (Assembler::new(Pid(1)), CallReports::default());
    let records = bytes.chunks(size_of::<CallHeader>() + 3 * SHORT_TEXT).filter_map(record::decode);
    records.for_each(|entry| assembler.take(FunctionEntry { goroutine: entry.goroutine % 2, ..entry }, &mut reports));
    assembler.expire(Moment(Duration::MAX), &mut reports);

    let text = String::from_utf8_lossy(bytes).replace("TOP-SECRET", "");
    let in_url = format!(r#"failed to call webhook: Post "https://a/TOP-SECRET?timeout=1s": {text}"#);
    let quoted = format!(r#"failed to call webhook: Post "https://a/?timeout=1s": {text} "TOP-SECRET""#);
    for message in [in_url, quoted, format!("failed to call webhook: TOP-SECRET {text}")] {
        assert!(
            !format!("{:?}", crate::observe::webhook_errors::of_admission(&message, Some(503), None))
                .contains("TOP-SECRET")
        );
    }
}

/// What the API says: its objects, its replies to our tests, and the free text in logs, Events and conditions.
pub fn cluster(bytes: &[u8]) {
    if let Ok(object) = serde_json::from_slice::<Object>(bytes) {
        WebhookKind::VARIANTS.iter().for_each(|kind| drop(object.clone().into_webhooks(*kind)));
        drop((object.clone().pod(), object.clone().service(), object.clone().policy(), object.endpoints()));
    }

    let text = String::from_utf8_lossy(bytes);
    let server = WebhookAddress::Service { name: ServiceName::new("default", "guard"), port: 443 };
    let webhook = Webhook::new(WebhookName::new("guard", WebhookKind::Validating), server.clone(), Trust::System);
    let cluster = Cluster { webhooks: vec![webhook.clone()], ..Cluster::default() };
    for body in [bytes, json!({"kind": "Status", "message": text}).to_string().as_bytes()] {
        for code in [200, 400, 403, 500, 503] {
            drop((
                reply::interpret(code, body, &webhook, &cluster.webhooks),
                relay_reply::interpret(code, 1, body, 443),
            ));
        }
    }

    let target = Target {
        selector: one_label("app", "guard"),
        ..Target::new(&server, &[&webhook], &cluster, CacheFreshness::Current)
    };
    for dossier in dossiers_that_say(&text).iter().chain(&serde_json::from_slice(bytes).ok()) {
        let background = Background {
            dossier,
            now: WallTime::default(),
            began: None,
            changes: Vec::new(),
            apiserver: None,
            master: None,
        };
        for cause in [Cause::NoEndpoints, Cause::Reset, Cause::CertificateInvalid, Cause::SynUnanswered] {
            root_causes::explain(Verdict::new(cause, "", "").about(target.subject()), &target, &cluster, &background);
        }
    }
}

/// In one, a pod crashes. In the other, no pod is made.
fn dossiers_that_say(text: &str) -> [Dossier; 2] {
    let (metadata, time) = (json!({"name": "guard", "labels": {"app": "guard"}}), WallTime::default());
    let exit = json!({"terminated": {"exitCode": 1, "message": text, "finishedAt": time}});
    let container = json!({"name": "webhook", "state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": exit});
    let pod = json!({"metadata": metadata, "status": {"phase": "Running", "containerStatuses": [container]}});
    let event = json!({"involvedObject": {"kind": "Pod", "name": "guard"}, "type": "Warning", "reason": "FailedMount", "message": text, "lastTimestamp": time});
    let refusal = json!({"type": "ReplicaFailure", "status": "True", "message": text});
    let workload = json!({"metadata": metadata, "spec": {"replicas": 1, "template": {"metadata": metadata}}, "status": {"conditions": [refusal]}});
    let read = |parts: Value| serde_json::from_str::<Dossier>(&parts.to_string()).expect("only its texts vary");
    let log = Log { pod: "guard".into(), container: "webhook".into(), lines: logs::lines(text) };
    [
        Dossier { logs: Part::Read(vec![log]), ..read(json!({"pods": {"read": [pod]}, "events": {"read": [event]}})) },
        read(json!({"pods": {"read": []}, "workloads": {"read": [workload]}})),
    ]
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index, test_runner::RngSeed};

    const SAMPLES: [&[u8]; 10] = [
include_bytes!("../../tests/fixtures/list.json"),
include_bytes!("../../tests/fixtures/k0s.yaml"),
include_bytes!("../../tests/fixtures/talos.yaml"),
        include_bytes!("../../tests/fixtures/install-config.yaml"),
        include_bytes!("../../tests/fixtures/kubeadm.yaml"),
        include_bytes!("../../tests/fixtures/static-pod.yaml"),
        include_bytes!("../../tests/fixtures/k3s.yaml"),
        include_bytes!("../../tests/fixtures/webhooks.yaml"),
        include_bytes!("../../tests/fixtures/state-v1/journal/0000000000000001.jsonl"),
        b"--service-cluster-ip-range 10.0.0.0/8,::/0 --etcd-servers=https://a:1/ HTTPS_PROXY=http://a:b@c:1 NO_PROXY=*.a,[::1]:2,10.0.0.0/8",
    ];

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn damaged_files(sample: Index, edits in proptest::collection::vec((any::<Index>(), 0..8usize, r#"[\[\]{}:,&*<'"|>!#\\\- \n0-9é]{0,3}"#), 0..6)) {
            let mut bytes = sample.get(&SAMPLES).to_vec();
            for (at, length, new) in edits {
                let at = at.index(bytes.len());
                bytes.splice(at..(at + length).min(bytes.len()), new.bytes());
            }
            [super::files, super::process, super::journal].iter().for_each(|parse| parse(&bytes));
        }

        #[test]
        fn any_bytes(bytes in proptest::collection::vec(prop_oneof![0..4u8, any::<u8>()], 0..300)) {
            [super::files, super::process, super::journal, super::kernel, super::executable, super::calls, super::cluster].iter().for_each(|parse| parse(&bytes));
        }
    }
}
