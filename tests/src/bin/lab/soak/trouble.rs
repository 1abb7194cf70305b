//! The faults from which the soak draws, and the causes that are right for each.

use hookwatch_lab::{
    Cluster, Fault, Hook,
    callers::Callers,
    hook::{Ask, Behaviour},
    sleep_ms,
};

#[derive(Clone, Copy, Debug)]
pub enum Trouble {
    Staged(Fault),
    Webhook(Behaviour),
}

impl Trouble {
    pub fn random() -> Self {
        use Behaviour::*;
        let staged = Fault::ALL.iter().filter(|fault| **fault != Fault::CrashInCall).map(|fault| Self::Staged(*fault));
        let own = [Panic, PanicRarely, Error500, Garbage, Hang, HangAfterHeaders, HangThenAbort, PatchNotBase64]
            .map(Self::Webhook);
        fastrand::choice(Vec::from_iter(staged.chain(own))).unwrap()
    }

    /// The others leave pooled connections working.
    fn breaks_open_connections(self) -> bool {
        !matches!(self, Self::Staged(Fault::NoKubeProxy | Fault::NoEndpoints | Fault::StaleBackend))
    }

    /// A call on a pooled connection may meet a fault at another step than one that has to dial.
    pub fn right_causes(self, has_names: bool) -> Vec<&'static str> {
        match self {
            Self::Staged(Fault::PodPortFiltered | Fault::CniRestart) => vec!["syn_unanswered", "peer_silent"],
            Self::Staged(Fault::PortClosed) => vec!["refused", "reset"],
            Self::Staged(Fault::FrozenWebhook) => vec!["tls_stalled", "slow_response"],
            // The webhook restarts to take up the certificate.
            Self::Staged(Fault::ExpiredCertificate) => vec!["certificate_invalid", "refused", "reset"],
            Self::Staged(fault) => vec![if has_names { fault.story().1 } else { fault.cause_without_names() }],
            Self::Webhook(Behaviour::Panic | Behaviour::PanicRarely) => vec!["reset"],
            Self::Webhook(Behaviour::Error500 | Behaviour::Garbage | Behaviour::PatchNotBase64) => vec!["bad_response"],
            Self::Webhook(_) => vec!["slow_response"],
        }
    }

    /// Lets 20 callers run into it. They go on until they are stopped.
    pub fn inflict(self, cluster: &mut Cluster, hook: &mut Hook) -> Callers {
        let ask = match self {
            Self::Staged(Fault::SlowWebhook) => Ask::sleep(5000),
            Self::Staged(Fault::MtuInbound) => Ask { answer_bytes: 2000, ..Ask::default() },
            _ => Ask { request_bytes: 1000, ..Ask::default() },
        };
        let early = (self.breaks_open_connections() && fastrand::bool()).then(|| Callers::start(hook, 20, ask));
        sleep_ms(if early.is_some() { 700 } else { 0 });
        match self {
            Self::Staged(fault) => fault.stage(cluster, hook),
            Self::Webhook(behaviour) => hook.behave(behaviour),
        }
        let callers = early.unwrap_or_else(|| Callers::start(hook, 20, ask));
        sleep_ms(2000);
        callers
    }
}
