//! The BPF programs' own log. It is compiled out by the verifier unless `--log-level` is `debug`.

use aya::Ebpf;
use aya_log::EbpfLogger;

pub struct BpfLog(EbpfLogger<ToTracing>);

impl BpfLog {
    pub fn open(ebpf: &mut Ebpf) -> anyhow::Result<Self> {
        Ok(Self(EbpfLogger::init_with_logger(ebpf, ToTracing)?))
    }

    pub fn flush(&mut self) {
        self.0.flush();
    }
}

struct ToTracing;

impl log::Log for ToTracing {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        tracing::debug!("probes: {}", record.args());
    }

    fn flush(&self) {}
}
