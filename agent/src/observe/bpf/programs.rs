//! The loaded programs that are attached and detached while the agent runs.

use std::{any::Any, collections::BTreeMap, fs::File};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    programs::{
        BtfTracePoint, CgroupAttachMode, CgroupSock, CgroupSockAddr, FEntry, KProbe, Program, ProgramError,
        RawTracePoint, SockOps,
    },
};

pub const CONNECT_FUNCTION: &str = "security_socket_connect";

/// Detaches its programs when dropped. Nothing is pinned, so they also go with the process.
#[derive(Default)]
pub struct Links(Vec<Box<dyn Any + Send>>);

/// Attaches a program, and gives its link to a [`Links`].
macro_rules! link {
    ($links:ident, $programs:ident, $name:expr, $kind:ty $(, $argument:expr)*) => {
        $programs.get::<$kind>($name).and_then(|program| {
            let id = program.attach($($argument),*)?;
            $links.0.push(Box::new(program.take_link(id)?));
            Ok(())
        })
    };
}

pub struct Programs {
    pub ebpf: Ebpf,
    /// Why the kernel would not load those that another can stand in for.
    pub refused: BTreeMap<String, String>,
}

impl Programs {
    pub fn get<'a, P>(&'a mut self, name: &str) -> Result<&'a mut P>
    where
        &'a mut P: TryFrom<&'a mut Program, Error = ProgramError>,
    {
        if let Some(why) = self.refused.get(name) {
            anyhow::bail!("{why}");
        }
        Ok(self.ebpf.program_mut(name).with_context(|| format!("the object has no program {name}"))?.try_into()?)
    }

    /// Ends come before beginnings, so that no flow is entered that nothing would remove.
    pub fn hook(&mut self, cgroup: &File) -> Result<Links> {
        // For a link, this mode means "beside other programs".
        let (mut links, mode) = (Links::default(), CgroupAttachMode::Single);
        link!(links, self, "release", CgroupSock, cgroup, mode)?;
        link!(links, self, "tcp_event", SockOps, cgroup, mode)?;
        link!(links, self, "connect4", CgroupSockAddr, cgroup, mode)?;
        link!(links, self, "connect6", CgroupSockAddr, cgroup, mode)?;
        links.0.reverse();
        Ok(links)
    }

    /// Also says how `connect()` is seen: the cheapest way that the kernel allows now. Before
    /// Linux 5.13, an fentry program can be attached only once.
    pub fn attach_host_wide(&mut self) -> Result<(Links, &'static str)> {
        let mut links = Links::default();
        link!(links, self, "destroyed", RawTracePoint, "tcp_destroy_sock")?;
        link!(links, self, "state_changed", BtfTracePoint)?;
        let way = link!(links, self, "connect_fentry", FEntry)
            .map(|()| "fentry")
            .or_else(|_| link!(links, self, "connect_kprobe", KProbe, CONNECT_FUNCTION, 0).map(|()| "a kprobe"))
            .or_else(|_| {
                link!(links, self, "connect_syscall", RawTracePoint, "sys_enter").map(|()| "the system call tracepoint")
            })?;
        links.0.reverse();
        Ok((links, way))
    }
}
