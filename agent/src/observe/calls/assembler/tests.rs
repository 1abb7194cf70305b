//! Calls and their results, from entries that are repeated or missed.

use hookwatch_common::go_type;

use super::*;

fn attempt_ended(kind: u8) -> Arguments {
    Arguments::AttemptEnded(TypedError { type_and_context: kind.into(), ..TypedError::default() })
}

fn webhook(kind: WebhookKind) -> WebhookName {
    WebhookName::new("w.example.com", kind)
}

/// A letter for each entry on one goroutine.
fn outcomes(entries: &str) -> Vec<Outcome> {
    let (mut assembler, mut reports, mut calls) = (Assembler::new(Pid(1)), CallReports::default(), 0);
    let error =
        |end: &str| Arguments::CallError(format!(r#"failed to call webhook: Post "https://a/?timeout=1s": {end}"#));
    for letter in entries.chars() {
        calls += u64::from(letter == ' ');
        let (admission, took) = (webhook(WebhookKind::Validating), Duration::from_nanos(calls));
        let end = |status, rejected| Arguments::End { webhook: admission.clone(), took, status, rejected };
        let arguments = match letter {
            's' => Arguments::Call { webhook: admission, server: None, is_a_test: false },
            'a' => end(200, false),
            'e' => end(503, false),
            'E' => end(503, true),
            'B' => end(400, true),
            'i' => Arguments::Rejection(RejectionType::Internal),
            'd' => Arguments::Rejection(RejectionType::Denied),
            'r' => Arguments::Rejection(RejectionType::CallFailed),
            'm' => error("EOF"),
            'c' => error("context canceled"),
            'o' => Arguments::FailOpen(admission),
            'v' => Arguments::Call { webhook: webhook(WebhookKind::Conversion), server: None, is_a_test: false },
            'g' => Arguments::ConversionAnswered,
            'f' => Arguments::ConversionFailed { took },
            'u' => Arguments::UrlError(TypedError::default()),
            'p' => Arguments::Call { webhook: webhook(WebhookKind::Aggregated), server: None, is_a_test: false },
            '4' => Arguments::ProxyAnswered(404),
            '5' => Arguments::ProxyAnswered(503),
            'x' => Arguments::ProxyFailed("error trying to reach service: EOF".into()),
            'y' => Arguments::ProxyFailed("error trying to reach service: context canceled".into()),
            'z' => Arguments::ProxyRefused(webhook(WebhookKind::Aggregated), 503),
            'w' => Arguments::Call { webhook: webhook(WebhookKind::Authorization), server: None, is_a_test: false },
            'h' => Arguments::StatusError(500),
            'n' => attempt_ended(go_type::NIL),
            'k' => attempt_ended(go_type::CANCELLED),
            't' => attempt_ended(go_type::API_STATUS),
            _ => continue,
        };
        assembler.take(
            FunctionEntry {
                pid: Pid(1),
                goroutine: 1,
                at: Moment(Duration::from_millis(calls)),
                arguments: Some(arguments),
            },
            &mut reports,
        );
    }
    assembler.expire(Moment(Duration::from_secs(100)), &mut reports);
    assert!(assembler.goroutines.is_empty());
    let outcome = |report: CallReport| {
        if let CallStep::Ended { result, .. } = report.step { Some(result.outcome()) } else { None }
    };
    reports.queue.into_iter().filter_map(outcome).collect()
}

#[test]
fn each_call_ends_once_whichever_entry_is_repeated_or_missed_at_its_start() {
    use Outcome::*;
    let table = [
        ("sa", Answered),
        ("sdE", Answered),
        ("srEmm", Rejected),
        ("siE", Rejected),
        ("siB", Cancelled),
        ("semom", AdmittedUnchecked),
        ("sEc", Cancelled),
        ("sec", Cancelled),
        ("sem", Cancelled),
        ("vg", Answered),
        ("vgf", Rejected),
        ("vfu", Rejected),
        ("p4", Answered),
        ("p5", Rejected),
        ("px", Rejected),
        ("py", Cancelled),
        ("z", Rejected),
        ("wn", Answered),
        ("wk", Cancelled),
        ("wht", Rejected),
    ];
    for (entries, outcome) in table {
        for at in 0..entries.len() {
            let repeated = format!("{}{}", &entries[..=at], &entries[at..]);
            assert_eq!(outcomes(&repeated), [outcome], "{repeated}");
        }
        assert_eq!(outcomes(&format!("{entries} {entries} sa")), [outcome, outcome, Answered], "{entries}");
        if let Some(attached_late) = entries.strip_prefix('s') {
            assert_eq!(outcomes(attached_late), [outcome], "{attached_late}");
        }
    }
}
