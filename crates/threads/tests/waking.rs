//! In a process of its own, since other tests' jobs would wake the workers too.

use std::thread;

use onnxfit_threads::Threads;

#[test]
fn sleeping_workers_wake_each_other() {
    let threads = Threads::new(12).unwrap();
    for _ in 0..3 {
        thread::sleep(std::time::Duration::from_millis(20));
        // Each task waits for all the others, so this ends only if every thread takes one.
        let barrier = std::sync::Barrier::new(12);
        threads.map(12, |(), _| _ = barrier.wait());
    }
}
