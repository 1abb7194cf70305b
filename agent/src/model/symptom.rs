//! What was seen to go wrong.

use serde::{Deserialize, Serialize};

/// What went wrong, before any thought of why.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Symptom {
    NeverSent,
    NoPort,
    /// The SYN has had no answer, and the socket holds no error.
    SynSilent,
    /// The SYN was answered with a TCP reset.
    SynReset,
    /// The attempt got this `errno` from something other than a TCP segment.
    SynError(i32),
    /// The kernel ended the attempt, and its error was read before the BPF programs saw it.
    ErrorRead,
    Unacknowledged,
    /// Some of the peer's data does not arrive.
    Gap,
    NotReading,
    HelloUnanswered,
    Unanswered,
    /// The apiserver closed a connection that had a call outstanding.
    GivenUp,
    /// The peer closed the connection with a call outstanding.
    PeerClosed,
    PeerReset,
}

impl Symptom {
    pub fn while_connecting(self) -> bool {
        matches!(
            self,
            Self::NeverSent | Self::NoPort | Self::SynSilent | Self::SynReset | Self::SynError(_) | Self::ErrorRead
        )
    }

    /// A packet should have gone out, and nothing shows that it reached the peer.
    pub fn unheard(self) -> bool {
        matches!(self, Self::SynSilent | Self::SynError(_) | Self::ErrorRead | Self::Unacknowledged)
    }

    /// All that was sent has been delivered, and the next word is the webhook's.
    pub fn awaits_the_webhook(self) -> bool {
        matches!(self, Self::HelloUnanswered | Self::Unanswered | Self::GivenUp)
    }

    /// Whether this host's addresses, routes or links can be the cause.
    pub fn may_be_path(self) -> bool {
        self.unheard() || self == Self::NeverSent
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CertificateFault {
    Expired,
    NotYetValid,
    /// If it is not in the `caBundle`, it is an intermediate that the server sends.
    AuthorityExpired {
        in_bundle: bool,
    },
    AuthorityNotYetValid,
    /// The apiserver's error does not say which certificate of the chain it means.
    ChainOutOfDate {
        is_early: bool,
    },
    /// The apiserver's error is of that kind, and no CA of the `caBundle` has expired.
    LeafOrIntermediateExpired,
    WrongName,
    WrongAuthority,
    /// The authority is unknown, and none is configured.
    NoBundle,
    BadBundle,
    Other(String),
}
