//! A parallel map whose results are taken in order, for the passes that open a data set. They block on files and
//! networks, so they stay off the pool that computes.

use std::sync::mpsc::sync_channel;
use std::thread;

use crate::Result;

const MOST_THREADS: usize = 4;

/// Gives `take` the result of `work` on each item, in order, up to the first error. Each thread has its own `state`.
pub(super) fn in_order<Item: Sync, State, T: Send>(
    items: &[Item],
    state: impl Fn() -> State + Sync,
    work: impl Fn(&mut State, &Item) -> Result<T> + Sync,
    take: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    in_order_on(thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS), items, state, work, take)
}

/// As [`in_order`], on up to this many threads, for work that waits more than it computes.
pub(crate) fn in_order_on<Item: Sync, State, T: Send>(
    threads: usize,
    items: &[Item],
    state: impl Fn() -> State + Sync,
    work: impl Fn(&mut State, &Item) -> Result<T> + Sync,
    mut take: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    let threads = threads.min(items.len());
    let results = |first: usize| {
        let (mut state, work) = (state(), &work);
        items.iter().skip(first).step_by(threads.max(1)).map(move |item| work(&mut state, item))
    };
    if threads < 2 {
        return results(0).try_for_each(|result| take(result?));
    }
    thread::scope(|scope| {
        let start = |first| {
            let ((sender, receiver), results) = (sync_channel(1), &results);
            scope.spawn(move || results(first).try_for_each(|result| sender.send(result).ok()));
            receiver
        };
        let receivers = Vec::from_iter((0..threads).map(start));
        receivers.iter().cycle().map_while(|receiver| receiver.recv().ok()).try_for_each(|result| take(result?))
    })
}
