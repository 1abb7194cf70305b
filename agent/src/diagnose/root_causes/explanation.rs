//! What a rule concludes, and the facts that it cites.

use crate::model::*;

const MOST_FACTS: usize = 6;

pub struct Explanation {
    pub root_cause: RootCause,
    /// `None` where the fix for its cause stands.
    pub fix: Option<Fix>,
}

impl Explanation {
    pub fn new(rule: RootRule, certainty: Certainty, summary: impl Into<String>) -> Self {
        Self { root_cause: RootCause { rule, certainty, summary: summary.into(), facts: Vec::new() }, fix: None }
    }

    pub fn stated(rule: RootRule, summary: impl Into<String>) -> Self {
        Self::new(rule, Certainty::Stated, summary)
    }

    pub fn citing(mut self, facts: impl IntoIterator<Item = Fact>) -> Self {
        self.root_cause.facts.extend(facts);
        self.root_cause.facts.truncate(MOST_FACTS);
        self
    }

    pub fn citing_first(mut self, fact: Option<Fact>) -> Self {
        self.root_cause.facts.splice(0..0, fact);
        self
    }

    pub fn fixed_by(self, fix: impl Into<Fix>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    pub fn at_most(mut self, certainty: Certainty) -> Self {
        self.root_cause.certainty = self.root_cause.certainty.max(certainty);
        self
    }
}

/// `None` for an empty text.
pub fn quotation(source: String, text: &OutsideText, time: Option<WallTime>) -> Option<Fact> {
    (!text.is_empty()).then(|| Fact { kind: FactKind::Quotation, source, text: text.quoted(), time })
}

pub fn of_event(event: &ClusterEvent) -> Option<Fact> {
    let ObjectReference { kind, name, .. } = &event.involved_object;
    let kind = if kind == "Pod" { "pod" } else { kind };
    quotation(format!("Event on {kind} {name}"), &event.message, event.last_time())
}

/// `object` is such as "pod guard-0".
pub fn of_condition(object: &str, condition: &Condition) -> Option<Fact> {
    let text = if condition.message.is_empty() { &condition.reason.as_str().into() } else { &condition.message };
    quotation(format!("Condition {} of {object}", condition.r#type), text, condition.last_transition_time)
}

pub fn state(source: impl Into<String>, text: impl Into<String>) -> Fact {
    Fact { kind: FactKind::State, source: source.into(), text: text.into(), time: None }
}

pub fn change(source: impl Into<String>, text: impl Into<String>, time: Option<WallTime>) -> Fact {
    Fact { kind: FactKind::Change, source: source.into(), text: text.into(), time }
}

/// " by helm", or nothing.
pub fn by(owner: Option<&FieldOwner>) -> String {
    let manager = owner.map(|owner| owner.manager.quoted()).filter(|name| !name.is_empty() && name != "unknown");
    manager.map_or(String::new(), |name| format!(" by {}", shortened(&name, 60)))
}
