//! The kernel structure members that the probes read.
//!
//! Rust has no CO-RE relocations. The agent looks each member up in the kernel's BTF, checks its
//! size, and passes the offsets as read-only data.

macro_rules! fields {
    ($($name:ident = $path:literal, $size:literal;)*) => {
        /// A member of a kernel structure.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Field { $(#[doc = $path] $name,)* }

        impl Field {
            pub const ALL: &[Field] = &[$(Field::$name,)*];

            /// The structure's name, then the members that lead to this one.
            pub const fn path(self) -> &'static str {
                match self { $(Field::$name => $path,)* }
            }

            /// The size in bytes that the probes rely on; 0 where they only need the offset.
            pub const fn size(self) -> usize {
                match self { $(Field::$name => $size,)* }
            }
        }
    };
}

fields! {
    Family = "sock.__sk_common.skc_family", 2;
    State = "sock.__sk_common.skc_state", 1;
    Net = "sock.__sk_common.skc_net.net", 8;
    PeerV4 = "sock.__sk_common.skc_daddr", 4;
    PeerV6 = "sock.__sk_common.skc_v6_daddr", 16;
    PeerPort = "sock.__sk_common.skc_dport", 2;
    LocalV4 = "inet_sock.inet_saddr", 4;
    LocalV6 = "sock.__sk_common.skc_v6_rcv_saddr", 16;
    LocalPort = "inet_sock.inet_sport", 2;
    Protocol = "sock.sk_protocol", 2;
    SocketType = "sock.sk_type", 2;
    Error = "sock.sk_err", 4;
    SoftError = "sock.sk_err_soft", 4;
    ErrorQueue = "sock.sk_error_queue", 0;
    Backlog = "sock.sk_max_ack_backlog", 4;
    Cookie = "sock.__sk_common.skc_cookie", 0;
    Owner = "sock.sk_socket", 8;
    Mark = "sock.sk_mark", 4;
    LingerTime = "sock.sk_lingertime", 8;
    NetInode = "net.ns.inum", 4;

    Retransmits = "inet_connection_sock.icsk_retransmits", 1;
    Probes = "inet_connection_sock.icsk_probes_out", 1;
    PathMtu = "inet_connection_sock.icsk_pmtu_cookie", 4;
    LastReceive = "inet_connection_sock.icsk_ack.lrcvtime", 4;
    LastSend = "tcp_sock.lsndtime", 4;
    LastAck = "tcp_sock.rcv_tstamp", 4;
    BusySince = "tcp_sock.chrono_start", 4;
    LastTransmitNs = "tcp_sock.tcp_wstamp_ns", 8;
    LastDeliveryUs = "tcp_sock.delivered_mstamp", 8;
    BytesAcked = "tcp_sock.bytes_acked", 8;
    BytesReceived = "tcp_sock.bytes_received", 8;
    SegmentsIn = "tcp_sock.segs_in", 4;
    SegmentsOut = "tcp_sock.segs_out", 4;
    DataSegmentsIn = "tcp_sock.data_segs_in", 4;
    DataSegmentsOut = "tcp_sock.data_segs_out", 4;
    TotalRetransmits = "tcp_sock.total_retrans", 4;
    SendUnacked = "tcp_sock.snd_una", 4;
    SendNext = "tcp_sock.snd_nxt", 4;
    WriteEnd = "tcp_sock.write_seq", 4;
    SendWindow = "tcp_sock.snd_wnd", 4;
    WindowSequence = "tcp_sock.snd_wl1", 4;
    ReceiveNext = "tcp_sock.rcv_nxt", 4;
    ReceiveAcked = "tcp_sock.rcv_wup", 4;
    Mss = "tcp_sock.mss_cache", 4;
    MssClamp = "tcp_sock.rx_opt.mss_clamp", 2;
    SmoothedRtt = "tcp_sock.srtt_us", 4;
    ArrivedOutOfOrder = "tcp_sock.rcv_ooopack", 4;
    ResentNeedlessly = "tcp_sock.dsack_dups", 4;
    Sacked = "tcp_sock.sacked_out", 4;
    SacksReceived = "tcp_sock.recv_sack_cache", 32;
    SacksSent = "tcp_sock.selective_acks", 32;
    OutOfOrder = "tcp_sock.out_of_order_queue", 8;

    PacketSocket = "sk_buff.sk", 8;
    PacketDevice = "sk_buff.dev", 8;
    PacketArrival = "sk_buff.skb_iif", 4;
    PacketControl = "sk_buff.cb", 0;
    QueuedError = "sock_exterr_skb.ee.ee_errno", 4;
    PacketMark = "sk_buff.mark", 4;
    PacketRoute = "sk_buff._skb_refdst", 8;
    RouteDevice = "dst_entry.dev", 8;
    PacketHead = "sk_buff.head", 8;
    PacketProtocol = "sk_buff.protocol", 2;
    PacketNetwork = "sk_buff.network_header", 2;
    DeviceNet = "net_device.nd_net.net", 8;

    TaskFlags = "task_struct.flags", 4;
    TaskGroup = "task_struct.tgid", 4;
    TaskLeader = "task_struct.group_leader", 8;
    TaskStart = "task_struct.start_time", 8;
    TaskPid = "task_struct.thread_pid", 8;
    TaskPidLinks = "task_struct.pid_links", 0;
    TaskMemory = "task_struct.mm", 8;
    ArgumentsEnd = "mm_struct.arg_end", 8;
    TaskNamespaces = "task_struct.nsproxy", 8;
    NamespacesNet = "nsproxy.net_ns", 8;
    TaskFiles = "task_struct.files", 8;
    FilesTable = "files_struct.fdt", 8;
    TableSize = "fdtable.max_fds", 4;
    TableFiles = "fdtable.fd", 8;
    ProcInode = "proc_inode.vfs_inode", 0;
    ProcPid = "proc_inode.pid", 8;
    PidTasks = "pid.tasks", 0;
    PidLevel = "pid.level", 4;
    PidNumbers = "pid.numbers", 0;
    PidNamespaceInode = "pid_namespace.ns.inum", 4;
    FileInode = "file.f_inode", 8;
    FileData = "file.private_data", 8;
    InodeMode = "inode.i_mode", 2;
    SocketSock = "socket.sk", 8;
}
