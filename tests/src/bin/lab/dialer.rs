//! Makes connections to order. It reads one command from each line, and answers with a number.
//!
//! | command | does | answers |
//! |---|---|---|
//! | `dial ADDRESS` | starts a connection, and closes it if it fails | `connect()`'s errno |
//! | `probe ADDRESS` | the same, as the kubelet probes a pod | the same |
//! | `mark N` | gives later connections this firewall mark | 0 |
//! | `hold ADDRESS N` | opens connections and keeps them | how many opened |
//! | `pend ADDRESS N` | starts connections and keeps them | how many |
//! | `write BYTES`, `call BYTES` | writes on the latest held one; `call` reads an answer | 0 |
//! | `landlock` | forbids itself to connect | 0, or the errno |
//! | `close` | closes all that it holds | 0 |
//! | `churn ADDRESS N`, `fail ADDRESS N [PER_SECOND]` | connects and closes, again and again | nanoseconds |
//! | `flood ADDRESS N`, `bulk MIB`, `pingpong N`, `syscalls N` | other work for the benchmarks | nanoseconds |

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream, UdpSocket},
    os::fd::AsFd,
    time::{Duration, Instant},
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::resource::{Resource, getrlimit, setrlimit},
};
use socket2::{Domain, Socket, Type};

pub fn obey() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let (mut held, mut mark) = (Vec::<TcpStream>::new(), None);
    for line in std::io::stdin().lines().map_while(Result::ok) {
        let words: Vec<_> = line.split(' ').collect();
        let (address, number) =
            (|| words[1].parse::<SocketAddr>().unwrap(), |at: usize| words[at].parse::<usize>().unwrap());
        let (before, began) = (held.len(), Instant::now());
        let answer = match words[0] {
            "ping" => 0,
            "dial" => dial(address(), |socket| mark.map_or(Ok(()), |mark| socket.set_mark(mark))) as u128,
            "probe" => dial(address(), |socket| socket.set_linger(Some(Duration::from_secs(1)))) as u128,
            "mark" => {
                mark = Some(number(1) as u32);
                0
            }
            "hold" | "pend" => {
                let open = |_| {
                    if words[0] == "hold" {
                        TcpStream::connect(address()).ok()
                    } else {
                        Some(start(address()).0.into())
                    }
                };
                held.extend((0..number(2)).filter_map(open));
                (held.len() - before) as u128
            }
            "write" | "call" => {
                let (stream, mut bytes) = (held.last_mut().unwrap(), vec![b'x'; number(1)]);
                bytes[number(1) - 1] = if words[0] == "call" { b'\n' } else { b'x' };
                stream.set_nodelay(true).and_then(|()| stream.write_all(&bytes)).unwrap();
                stream.read_exact(&mut [0; 200][..if words[0] == "call" { 200 } else { 0 }]).unwrap();
                0
            }
            // Sends the acknowledgement that the kernel is holding back.
            "acknowledge" => {
                socket2::SockRef::from(held.last().unwrap()).set_tcp_quickack(true).unwrap();
                0
            }
            "landlock" => {
                hookwatch_lab::security_module::landlock().err().and_then(|error| error.raw_os_error()).unwrap_or(0)
                    as u128
            }
            "close" => std::mem::take(&mut held).len() as u128,
            // Both ends of idle connections, as an apiserver's clients and its accepted sockets.
            "pairs" => {
                let listener = TcpListener::bind("127.0.0.1:0").unwrap();
                held.extend((0..number(1)).flat_map(|_| pair(&listener)));
                0
            }
            work => {
                let typical = match work {
                    "churn" => churn(address(), number(2)),
                    "connects" => {
                        let to = address();
                        timed(number(2), || drop(TcpStream::connect(to).unwrap()))
                    }
                    "fail" => {
                        fail(address(), number(2), words.get(3).map(|_| number(3)));
                        began.elapsed()
                    }
                    "flood" => flood(address(), number(2)),
                    "bulk" => transfer(64 * 1024, number(1) * 16, false),
                    "pingpong" => transfer(100, number(1), true),
                    "syscalls" => timed(number(1), || _ = std::hint::black_box(nix::unistd::getppid())),
                    _ => panic!("no such command: {line}"),
                };
                typical.as_nanos()
            }
        };
        println!("{answer}");
    }
}

fn start(to: SocketAddr) -> (Socket, i32) {
    start_with(to, |_| Ok(()))
}

fn start_with(to: SocketAddr, prepare: impl FnOnce(&Socket) -> std::io::Result<()>) -> (Socket, i32) {
    let socket = Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), None).unwrap();
    prepare(&socket).unwrap();
    let errno = socket.connect(&to.into()).err().and_then(|error| error.raw_os_error()).unwrap_or(0);
    (socket, errno)
}

fn dial(to: SocketAddr, prepare: impl FnOnce(&Socket) -> std::io::Result<()>) -> i32 {
    let (socket, errno) = start_with(to, prepare);
    if errno == libc::EINPROGRESS {
        std::thread::spawn(move || {
            poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], PollTimeout::from(30_000u16))
        });
    }
    errno
}

fn pair(listener: &TcpListener) -> [TcpStream; 2] {
    [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0]
}

/// The time for all, at the pace of the median among 100 batches, which a neighbour's burst
/// on a shared machine does not move.
fn timed(count: usize, mut work: impl FnMut()) -> Duration {
    let mut batches = [(); 100].map(|()| {
        let began = Instant::now();
        (0..count / 100).for_each(|_| work());
        began.elapsed()
    });
    batches.sort();
    batches[50] * 100
}

/// Both ends are in this thread, so that no scheduler blurs the measurement.
fn churn(address: SocketAddr, count: usize) -> Duration {
    let listener = TcpListener::bind(address).unwrap();
    timed(count, || drop(pair(&listener)))
}

fn fail(to: SocketAddr, count: usize, per_second: Option<usize>) {
    let began = Instant::now();
    for done in 0..count {
        drop(start(to));
        if let Some(rate) = per_second.filter(|_| done % 64 == 0) {
            std::thread::sleep(Duration::from_secs_f64(done as f64 / rate as f64).saturating_sub(began.elapsed()));
        }
    }
}

fn flood(to: SocketAddr, count: usize) -> Duration {
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    socket.connect(to).unwrap();
    timed(count, || drop(socket.send(&[0; 64])))
}

fn transfer(size: usize, count: usize, answered: bool) -> Duration {
    let ([mut near, mut far], mut buffer) = (pair(&TcpListener::bind("127.0.0.1:0").unwrap()), vec![0; size]);
    near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
    timed(count, || {
        near.write_all(&buffer).and_then(|()| far.read_exact(&mut buffer)).unwrap();
        if answered {
            far.write_all(&buffer).and_then(|()| near.read_exact(&mut buffer)).unwrap();
        }
    })
}
