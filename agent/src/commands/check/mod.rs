//! `check`: reads what there is to read, and checks it once.

mod all_contexts;
mod cluster;
mod progress;
mod waiting;

use std::{
    path::PathBuf,
    process::ExitCode,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use futures_util::future::OptionFuture;

use self::{cluster::ClusterReading, progress::ProgressLine};
use super::{
    allocator,
    flags::{self, LogLevel},
    logging, print_result,
    this_host::{self, Search, ThisHost},
};
use crate::{
    diagnose,
    diagnose::check::{Apiserver, Caller},
    model::{
        ApiContact, CheckRequest, Checklist, Cluster, Counters, Dial, DialOutcome, DossierRequest, Ignored,
        OutsideText, Plan, PodPort, PodReview, Process, Relay, Relayed, Severity, TestCall, Via, Webhook, Workload,
    },
    observe::cluster::{
        Credentials,
        dossier::{self, Gathered},
        metrics,
        relay::PodDialler,
        test_calls::TestCaller,
    },
    report::{
        checklist::{self},
        terminal::{self, Format, Palette},
        text::Detail,
    },
};

/// So that a hundred timeouts take as long as one.
pub const MOST_DIALS_AT_ONCE: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum ChosenVia {
    /// `host` where an apiserver runs in this network namespace, otherwise `apiserver`
    Auto,
    /// Dial the webhooks from this machine
    Host,
    /// Have the apiserver dial them, which works from anywhere
    Apiserver,
}

/// Test every webhook once, with only a kubeconfig
#[derive(Clone, clap::Args)]
#[command(after_help = "\
Examples:
  hookwatch check --context production
  hookwatch check --wait 2m --drain worker-3
  helm template ./chart | hookwatch check --from - --strict")]
pub struct CheckArgs {
    /// Test from this host, or from the apiserver
    #[arg(long, env = "HOOKWATCH_VIA", default_value = "auto")]
    via: ChosenVia,
    /// List every test, and not only the problems
    #[arg(long, short, env = "HOOKWATCH_VERBOSE", value_parser = clap::builder::FalseyValueParser::new())]
    verbose: bool,
    /// Check a file or a folder
    ///
    /// It may hold webhook manifests, the apiserver's pod or a cluster's configuration. Give - for standard input.
    #[arg(long, env = "HOOKWATCH_FROM", value_name = "FILE")]
    from: Vec<PathBuf>,
    /// Check every context of the kubeconfig
    #[arg(long, env = "HOOKWATCH_ALL_CONTEXTS", conflicts_with_all = ["context", "from", "no_dial", "via", "api_server"], value_parser = clap::builder::FalseyValueParser::new())]
    all_contexts: bool,
    /// Send no packet, not even to the API or a name server. Webhooks then come from the
    /// agent's cache
    #[arg(long, hide_short_help = true, env = "HOOKWATCH_NO_DIAL", value_parser = clap::builder::FalseyValueParser::new())]
    no_dial: bool,
    /// Make no dry-run request
    #[arg(long, env = "HOOKWATCH_NO_CALL", value_parser = clap::builder::FalseyValueParser::new())]
    no_call: bool,
    /// Repeat until all works, for at most this long
    #[arg(long, env = "HOOKWATCH_WAIT", value_name = "DURATION", value_parser = flags::duration, conflicts_with = "all_contexts")]
    wait: Option<Duration>,
    /// Also say what draining this node would break
    ///
    /// The flag may be repeated, for nodes that are drained together.
    #[arg(long, env = "HOOKWATCH_DRAIN", value_name = "NODE", value_delimiter = ',', conflicts_with = "all_contexts")]
    drain: Vec<String>,
    /// Exit with 1 for warnings too
    #[arg(long, env = "HOOKWATCH_STRICT", value_parser = clap::builder::FalseyValueParser::new())]
    strict: bool,
    /// Leave out a known finding
    ///
    /// With a NAME, this applies to one webhook, configuration or Service. The flag may be repeated.
    #[arg(long, env = "HOOKWATCH_IGNORE", value_name = "CAUSE[=NAME]", value_delimiter = ',', value_parser = ignored)]
    ignore: Vec<Ignored>,
    /// Whether to leave out the tests of what could go wrong later.
    #[arg(skip)]
    is_about_now: bool,
    #[command(flatten)]
    dialling: flags::DialFlags,
}

impl CheckArgs {
    /// For a command that checks one cluster before it changes a webhook.
    pub fn before_a_change(dialling: &flags::DialFlags) -> Self {
        Self {
            via: ChosenVia::Auto,
            verbose: false,
            from: Vec::new(),
            all_contexts: false,
            no_dial: false,
            no_call: false,
            wait: None,
            drain: Vec::new(),
            is_about_now: true,
            strict: false,
            ignore: Vec::new(),
            dialling: dialling.clone(),
        }
    }

    fn detail(&self) -> Detail {
        Detail::from_flag(self.verbose)
    }

    fn is_failed_by(&self, list: &Checklist) -> bool {
        list.count(Severity::Error) > 0 || (self.strict && !list.findings.is_empty())
    }
}

fn ignored(text: &str) -> Result<Ignored, &'static str> {
    let (cause, name) = text.split_once('=').map_or((text, None), |(cause, name)| (cause, Some(name.to_owned())));
    if name.as_deref() == Some("") {
        return Err("the name after = is empty");
    }
    Ok(Ignored {
        cause: clap::ValueEnum::from_str(cause, false)
            .map_err(|_| "there is no such cause; `hookwatch explain` lists them")?,
        name,
    })
}

pub fn run(args: &CheckArgs, format: Format, log_level: LogLevel) -> Result<ExitCode> {
    logging::start(log_level);
    super::raise_descriptor_limit();
    allocator::keep_small();
    if args.all_contexts {
        return all_contexts::run(args, format);
    }
    let plan = Plan::read(&args.from)?;
    allocator::release();
    let apiserver = apiserver_of_this_host(args)?;
    let runtime = super::runtime(MOST_DIALS_AT_ONCE)?;
    let list = match args.wait {
        Some(patience) => runtime.block_on(waiting::until_all_works(args, &plan, apiserver.as_ref(), patience)),
        None => runtime.block_on(check(args, plan, apiserver, |_| {})).map(|checked| checked.list),
    };
    runtime.shutdown_background();
    let list = list?;

    let text = if format == Format::Json {
        terminal::json(&list) + "\n"
    } else {
        checklist::text(&list, args.detail(), Palette::for_stdout())
    };
    print_result(&text)?;
    Ok(ExitCode::from(u8::from(args.is_failed_by(&list))))
}

/// Files describe a cluster to be, which an apiserver that runs here is no part of.
pub fn apiserver_of_this_host(args: &CheckArgs) -> Result<Option<Process>> {
    let is_about_this_host = args.from.is_empty() && args.dialling.context.context.is_none();
    this_host::find_apiserver(
        &args.dialling.selection,
        if is_about_this_host { Search::ByName } else { Search::OnlyChosen },
    )
}

pub struct Checked {
    pub list: Checklist,
    /// As it was checked.
    pub cluster: Cluster,
}

/// `narrow` may take out the webhooks that are not to be checked.
pub async fn check(
    args: &CheckArgs,
    plan: Plan,
    apiserver: Option<Process>,
    narrow: impl FnOnce(&mut Cluster),
) -> Result<Checked> {
    let mut reading = cluster::read(args, &plan, apiserver.as_ref()).await?;
    let all_webhooks = reading.cluster.webhooks.clone();
    narrow(&mut reading.cluster);
    let has_subject = apiserver.is_some() || !args.dialling.selection.cidr.is_empty() || !args.from.is_empty();
    ensure!(
        has_subject || reading.cluster != Cluster::default() || matches!(reading.api, ApiContact::Unavailable { .. }),
        "nothing to check: there is no kubeconfig, and no apiserver runs on this host. Give --kubeconfig, --cidr or --from"
    );
    // With no API to ask, there are only files or an agent's last view, and those are about this host.
    let via = match args.via {
        ChosenVia::Auto if apiserver.is_none() && reading.client.is_some() => Via::Apiserver,
        ChosenVia::Auto | ChosenVia::Host => Via::Host,
        ChosenVia::Apiserver => Via::Apiserver,
    };
    ensure!(
        via == Via::Host || !matches!(reading.api, ApiContact::NoCredentials | ApiContact::NotWanted),
        "--via apiserver needs the API: give --kubeconfig"
    );
    if via == Via::Apiserver {
        reading.forget_name_servers();
    }
    if let Some((_, client)) = &reading.client {
        cluster::refuse_unknown_nodes(client, &args.drain).await?;
    }
    let credentials = args.dialling.credentials().filter(|_| !matches!(reading.api, ApiContact::NotWanted));
    let cluster_flags = credentials.as_ref().map(Credentials::cluster_flags).unwrap_or_default();
    let ClusterReading { cluster, api, names, counters, client } = reading;
    let host = ThisHost::open()?;
    let request = CheckRequest {
        netns: host.system.netns,
        node: args.dialling.node.or_host_name(),
        time: SystemTime::now().into(),
        via,
        apiserver,
        plan,
        chosen_ranges: args.dialling.selection.cidr.clone(),
        cluster: cluster.clone(),
        api,
        names,
        counters,
        cluster_flags,
        makes_calls: !args.no_call && client.is_some(),
        looks_ahead: !args.is_about_now,
        drained: args.drain.clone(),
        ignored: args.ignore.clone(),
        dial_timeout: (!args.no_dial).then_some(args.dialling.timeout),
    };
    let progress = ProgressLine::default();
    let (connector, client) = client.unzip();
    let calls = client.as_ref().map(|client| TestCaller::new(client, &all_webhooks));
    let apiserver =
        RemoteApiserver { pods: PodDialler::new(connector.as_ref(), Duration::ZERO), client: client.as_ref(), calls };
    let (host, apiserver) = (progress.counting(host), progress.counting(apiserver));
    // A command that checks again and again says for itself what each round has found.
    let announce = |error| {
        if args.wait.is_none() && !args.is_about_now {
            progress.note_error(error)
        }
    };
    let checking = diagnose::check::run(request, &host, &apiserver, &announce);
    let list = if args.all_contexts { checking.await } else { progress.show_during(checking).await };
    Ok(Checked { list, cluster })
}

struct RemoteApiserver<'a> {
    pods: PodDialler,
    /// Its connection leads to the apiserver that gave the first reading of the counters.
    client: Option<&'a kube::Client>,
    calls: Option<TestCaller<'a>>,
}

impl Caller for RemoteApiserver<'_> {
    async fn call(&self, webhook: &Webhook) -> TestCall {
        match &self.calls {
            Some(calls) => calls.call(webhook).await,
            None => TestCall::NotMade("the API did not answer".into()),
        }
    }

    async fn review_at(&self, webhook: &Webhook, pod: &PodPort) -> PodReview {
        match &self.calls {
            Some(calls) => calls.review_at(webhook, pod).await,
            None => PodReview::Untold,
        }
    }

    async fn refusal_of_a_pod(&self, workload: &Workload) -> Option<OutsideText> {
        self.calls.as_ref()?.refusal_of_a_pod(workload).await
    }
}

impl Apiserver for RemoteApiserver<'_> {
    async fn dossiers(&self, requests: Vec<DossierRequest>) -> Vec<Gathered> {
        OptionFuture::from(self.client.map(|client| dossier::gather_once(client.clone(), requests)))
            .await
            .unwrap_or_default()
    }

    async fn relay(&self, relay: &Relay) -> Relayed {
        self.pods.relay(relay).await
    }

    async fn handshake(&self, dial: &Dial, pod: Option<&PodPort>) -> DialOutcome {
        self.pods.handshake(dial.clone(), pod).await
    }

    async fn counters_again(&self, first: &Counters, pause: Duration) -> Result<Counters, String> {
        metrics::counters_again(self.client.ok_or("the API did not answer")?, first, pause).await
    }
}
