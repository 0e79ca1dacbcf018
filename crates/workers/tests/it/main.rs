//! Groups whose other workers are this test program again, running the same test.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, process, thread};

use onnxfit_workers::{Error, Group, Launcher};

const TIMEOUT: Duration = Duration::from_secs(60);

fn group(count: usize) -> Group {
    Group::join(TIMEOUT).unwrap().unwrap_or_else(|| {
        let launcher = Launcher::new(env::current_exe().unwrap(), ["--exact", thread::current().name().unwrap()]);
        Group::spawn(count, &launcher, TIMEOUT).unwrap()
    })
}

/// Numbers of many sizes, so that the order in which they are added shows.
fn numbers(worker: usize, len: usize) -> Vec<f32> {
    (0..len).map(|at| ((at * 31 + worker * 17) % 101) as f32 / 7.0 * 100f32.powi(((at + worker) % 3) as i32)).collect()
}

#[test]
fn sums_are_added_in_the_order_of_the_workers() {
    let mut group = group(3);
    for len in [0, 1, 2, 1000, 1_200_001, 5] {
        let mut own = numbers(group.index(), len);
        let (first, rest) = own.split_at_mut(len / 3);
        group.sum(&mut [first, &mut [], rest]).unwrap();
        let [a, b, c] = [0, 1, 2].map(|worker| numbers(worker, len));
        assert!((0..len).all(|at| own[at] == a[at] + b[at] + c[at]), "{len}");
    }
    // A worker whose assertion failed would be missed here.
    group.exchange(&[]).unwrap();
}

#[test]
fn messages_of_any_size_reach_all() {
    let mut group = group(3);
    let message = |len: usize| Vec::from_iter((0..len).map(|at| (at * len % 251) as u8));
    for sizes in [[0, 0, 0], [3, 1016, 1017], [700_000, 0, 300_000]] {
        assert!(group.exchange(&message(sizes[group.index()])).unwrap() == sizes.map(message));
        let mut bytes = if group.index() == 0 { message(sizes[0]) } else { vec![0; sizes[0]] };
        group.broadcast(&mut bytes).unwrap();
        assert!(bytes == message(sizes[0]));
    }
    group.exchange(&[]).unwrap();
}

#[test]
fn each_ticket_is_drawn_once_and_changes_reach_all() {
    let mut group = group(3);
    let (tickets, floats) = (group.shared_counter().unwrap(), group.shared_floats(5001).unwrap().slice(1, 5000));
    for ticket in std::iter::repeat_with(|| tickets.draw()).take_while(|&ticket| ticket < 5000) {
        floats.add_change(ticket as usize, &[2.0], &[3.0]);
    }
    group.exchange(&[]).unwrap();
    let mut seen = [0.0; 5000];
    floats.read(0, &mut seen);
    assert!(seen == [1.0; 5000]);
    group.exchange(&[]).unwrap();
}

#[test]
fn a_worker_that_dies_is_named_while_another_is_awaited() {
    let (mut group, start) = (group(3), Instant::now());
    match group.index() {
        1 => thread::sleep(TIMEOUT),
        2 => process::exit(7),
        _ => {}
    }
    let error = group.exchange(&[]).unwrap_err();
    assert!(matches!(error, Error::Died { index: 2, status, .. } if status.code() == Some(7)), "{error}");
    assert!(group.sum(&mut [&mut [1.0]]).is_err());
    drop(group);
    assert!(start.elapsed() < TIMEOUT / 2);
}

#[test]
fn a_silent_worker_is_named() {
    let mut group = group(2);
    if group.index() == 1 {
        thread::sleep(TIMEOUT);
    }
    group.set_timeout(Duration::from_millis(50));
    assert!(group.exchange(&[]).unwrap_err().to_string().starts_with("worker 1 has been silent"));
}

#[test]
fn a_program_that_cannot_start_is_an_error() {
    let error = Group::spawn(2, &Launcher::new("/no/such/program", [""; 0]), TIMEOUT).err().unwrap();
    assert!(error.to_string().starts_with("cannot start worker 1"), "{error}");
}

#[test]
fn workers_end_with_a_main_process_that_is_killed() {
    const IS_CHILD: &str = "ONNXFIT_TEST_CHILD";
    if env::var_os(IS_CHILD).is_some() {
        let mut group = group(2);
        group.exchange(&[]).unwrap();
        if group.index() == 0 {
            eprintln!("joined");
        }
        thread::sleep(TIMEOUT);
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(IS_CHILD, "1");
    let mut main = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(main.stderr.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "joined");
    let start = Instant::now();
    main.kill().and_then(|()| main.wait()).unwrap();
    // The worker holds the same pipe, which therefore ends only when it does.
    lines.for_each(drop);
    assert!(start.elapsed() < TIMEOUT / 2);
}
