//! Order, resumption and the samplers.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use onnxfit_data::sampler::{BucketByLength, Distributed, Random, Weighted};
use onnxfit_data::{Batch, Loader, LoaderOptions, LoaderState, Tensor};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::numbers::{Numbers, numbers, rest, sorted};

/// A global batch as numbers with their augmentation noise, or `None` at the end of an epoch.
type Step = Option<Vec<(i64, u64)>>;

fn team(data: &Numbers, options: &LoaderOptions, threads: usize, workers: usize) -> Vec<Loader> {
    let loader = |worker| Loader::new(data.clone(), options.clone().threads(threads).worker(worker, workers)).unwrap();
    (0..workers).map(loader).collect()
}

fn step(team: &mut [Loader]) -> Step {
    let shares: Vec<_> = team.iter_mut().map(|loader| loader.next_batch().unwrap()).collect();
    assert!(shares.iter().all(|share| share.is_some() == shares[0].is_some()), "workers end an epoch together");
    let mut joined = Vec::new();
    for share in shares {
        let share = share?;
        assert_eq!(share.offset(), joined.len());
        joined
            .extend(numbers(&share).into_iter().zip(share.get("noise").map(Tensor::to_vec::<u64>).unwrap_or_default()));
    }
    Some(joined)
}

fn through_json(state: &LoaderState) -> LoaderState {
    serde_json::from_str(&serde_json::to_string(state).unwrap()).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_sample_comes_once_whatever_the_threads_workers_and_stops(
        lens in prop::collection::vec(0usize..12, 0..14),
        (batch_size, window, seed) in (1usize..17, 1usize..7, any::<u64>()),
        (shuffle, drop_last, tells_lens, bucket) in any::<(bool, bool, bool, bool)>(),
        teams in prop::array::uniform2((0usize..4, 1usize..5)),
        (stop, cache_size) in (0usize..200, prop::sample::select(vec![0usize, 300, 1 << 20])),
    ) {
        let total: usize = lens.iter().sum();
        let data = Numbers { tells_lens, ..Numbers::new(lens) };
        let mut options = LoaderOptions::new(batch_size).shuffle(shuffle).shuffle_chunks(window).seed(seed).drop_last(drop_last);
        if bucket {
            options = options.policy(BucketByLength::new(3));
        }
        let batches = if drop_last { total / batch_size } else { total.div_ceil(batch_size) };
        let mut alone = team(&data, &options, 0, 1);
        prop_assert_eq!(alone[0].batches_per_epoch(), (tells_lens || data.lens.is_empty()).then_some(batches as u64));
        let expected: Vec<Step> = (0..2 * (batches + 1)).map(|_| step(&mut alone)).collect();
        for epoch in expected.chunks(batches + 1) {
            prop_assert_eq!(&epoch[batches], &None);
            let mut seen = sorted(epoch.iter().flatten().flatten().map(|&(number, _)| number).collect());
            seen.dedup();
            prop_assert_eq!(seen.len(), total.min(batches * batch_size));
            prop_assert_eq!(epoch.iter().flatten().flatten().count(), seen.len());
        }

        let (stop, options) = (stop % expected.len(), options.cache_size(cache_size));
        let mut before = team(&data, &options, teams[0].0, teams[0].1);
        before.iter_mut().for_each(|loader| loader.plan_epochs(2));
        let mut stream: Vec<Step> = (0..stop).map(|_| step(&mut before)).collect();
        let state = through_json(&before[teams[0].1 - 1].state());
        let mut after = team(&data, &options, teams[1].0, teams[1].1);
        after.iter_mut().for_each(|loader| loader.load_state(&state).unwrap());
        stream.extend((stop..expected.len()).map(|_| step(&mut after)));
        prop_assert_eq!(stream, expected);
    }
}

fn loader(data: &Numbers, options: LoaderOptions) -> Loader {
    Loader::new(data.clone(), options).unwrap()
}

#[test]
fn a_resume_loses_nothing_that_was_prefetched_and_the_next_epoch_is_whole() {
    let (data, options) = (Numbers::new([250; 40]), LoaderOptions::new(50).shuffle_chunks(4).threads(4));
    let mut first = loader(&data, options.clone());
    let mut seen: Vec<_> = first.batches().take(45).flat_map(|batch| numbers(&batch.unwrap())).collect();
    let mut second = loader(&data, options);
    second.load_state(&first.state()).unwrap();
    seen.extend(rest(&mut second));
    assert_eq!(sorted(seen), Vec::from_iter(0..10_000));
    assert_eq!(sorted(rest(&mut second)), Vec::from_iter(0..10_000));
}

#[test]
fn only_planned_epochs_are_started_early() {
    let reads_in_an_epoch = |planned| {
        let data = Numbers::new([4, 4]);
        let mut loader = loader(&data, LoaderOptions::new(4).threads(1).shuffle_chunks(1));
        loader.plan_epochs(planned);
        for _ in 0..2 {
            loader.next_batch().unwrap().unwrap();
            std::thread::sleep(Duration::from_millis(20));
        }
        data.reads.load(SeqCst)
    };
    assert_eq!(reads_in_an_epoch(1), 2);
    // On a busy machine, the thread may be behind.
    assert!((0..500).any(|_| reads_in_an_epoch(2) > 2));
}

#[test]
fn a_resume_does_not_replay_the_epoch() {
    let options = LoaderOptions::new(10).shuffle_chunks(4).threads(0);
    let mut first = loader(&Numbers::new([10; 100]), options.clone());
    assert_eq!(first.batches().take(90).count(), 90);
    let data = Numbers::new([10; 100]);
    let mut second = loader(&data, options);
    second.load_state(&first.state()).unwrap();
    second.next_batch().unwrap();
    assert_eq!((data.reads.load(SeqCst), data.decodes.load(SeqCst)), (4, 10));
}

#[test]
fn a_state_of_version_1_resumes_at_the_same_sample() {
    let state = r#"{"version":1,"cursor":{"epoch":2,"position":8,"window":1,"offset":2},"skipped":0,"fingerprint":{
        "the edition":"1","the number of chunks":"4","the number of samples":"12","the seed":"5",
        "the chunk sampler":"spread","the example sampler":"random","the number of chunks shuffled together":"2"}}"#;
    let mut loader = loader(&Numbers::new([3; 4]), LoaderOptions::new(4).shuffle_chunks(2).seed(5));
    loader.load_state(&serde_json::from_str(state).unwrap()).unwrap();
    assert_eq!(rest(&mut loader), [1, 10, 2, 0]);
}

#[test]
fn changed_data_is_refused_with_what_changed() {
    let state = loader(&Numbers::new([5, 5]), LoaderOptions::new(2)).state();
    let mut changed = loader(&Numbers { edition: 2, ..Numbers::new([5, 6]) }, LoaderOptions::new(2));
    let message = changed.load_state(&state).unwrap_err().to_string();
    assert!(
        message.ends_with("the edition was 1 and is now 2; the number of samples was 10 and is now 11"),
        "{message}"
    );
}

#[test]
fn order_does_not_depend_on_thread_timing() {
    let (data, options) = (Numbers::new([7; 30]), LoaderOptions::new(4).shuffle_chunks(3));
    let dawdle = |chunk: usize| {
        std::thread::sleep(Duration::from_micros(chunk as u64 * 37 % 5 * 300));
        Ok(())
    };
    let slow = Numbers { on_read: Arc::new(dawdle), ..data.clone() };
    assert_eq!(rest(&mut loader(&slow, options.clone().threads(5))), rest(&mut loader(&data, options.threads(0))));
}

#[test]
fn seeds_and_epochs_differ_and_a_reset_repeats_the_epoch() {
    let data = Numbers::new([9; 9]);
    let mut first = loader(&data, LoaderOptions::new(5));
    let epochs = [rest(&mut first), rest(&mut first)];
    assert_ne!(epochs[0], epochs[1]);
    assert_ne!(epochs[0], rest(&mut loader(&data, LoaderOptions::new(5).seed(1))));
    first.start_epoch(1);
    first.next_batch().unwrap();
    first.reset();
    assert_eq!(rest(&mut first), epochs[1]);
    assert_eq!(rest(&mut loader(&data, LoaderOptions::new(5).shuffle(false))), Vec::from_iter(0..81));
}

#[test]
fn each_window_of_sorted_data_holds_every_class_equally() {
    let mut loader = loader(&Numbers::new([10; 200]), LoaderOptions::new(200).shuffle_chunks(20));
    for window in loader.batches() {
        let mut counts = [0; 10];
        numbers(&window.unwrap()).iter().for_each(|number| counts[*number as usize / 200] += 1);
        assert_eq!(counts, [20; 10]);
    }
}

#[test]
fn distributed_ranks_cover_the_data_once_even_with_fewer_chunks_than_ranks() {
    for by_chunk in [true, false] {
        let mut seen = Vec::new();
        for rank in 0..5 {
            let (sampler, options) = (Distributed::new(Random, rank, 5).unwrap(), LoaderOptions::new(4));
            let options = if by_chunk { options.chunk_sampler(sampler) } else { options.example_sampler(sampler) };
            let mut loader = loader(&Numbers::new([6, 7, 8]), options);
            let own = rest(&mut loader);
            assert_eq!(loader.samples_per_epoch(), Some(own.len() as u64));
            seen.extend(own);
        }
        assert_eq!(sorted(seen), Vec::from_iter(0..21));
    }
}

#[test]
fn weighted_draws_follow_the_weights() {
    let drawn =
        rest(&mut loader(&Numbers::new([3000; 3]), LoaderOptions::new(64).example_sampler(Weighted::examples())));
    let count = |weight| drawn.iter().filter(|&number| number % 3 == weight).count();
    assert!(count(0) == 0 && count(1).abs_diff(3000) < 200 && count(1) + count(2) == 9000);

    let options = LoaderOptions::new(4).chunk_sampler(Weighted::chunks(vec![0.0, 1.0, 0.0]));
    assert_eq!(sorted(rest(&mut loader(&Numbers::new([2; 3]), options))), [2, 2, 2, 3, 3, 3]);
}

#[test]
fn bucketing_saves_padding_across_windows() {
    let padded = |options: LoaderOptions| -> i64 {
        let longest = |numbers: Vec<i64>| numbers.iter().map(|number| number % 100).max().unwrap();
        loader(&Numbers::new([501; 8]), options.shuffle_chunks(2))
            .batches()
            .map(|batch| longest(numbers(&batch.unwrap())))
            .sum()
    };
    assert!(padded(LoaderOptions::new(16).policy(BucketByLength::new(20))) * 10 < padded(LoaderOptions::new(16)) * 6);
}

#[test]
fn the_cache_is_bounded_in_bytes() {
    let read_after_one_batch = |records: usize| {
        let data = Numbers::new(vec![records; 50]);
        let mut loader = loader(&data, LoaderOptions::new(1).shuffle(false).threads(4).cache_size(100_000));
        loader.next_batch().unwrap();
        std::thread::sleep(Duration::from_millis(30));
        data.reads.load(SeqCst)
    };
    // 25,000 bytes are for chunks: three of 8,000 bytes, or just the one in use if it alone is larger.
    assert!(read_after_one_batch(1000) <= 3);
    assert_eq!(read_after_one_batch(10_000), 1);
}

#[test]
fn samples_are_decoded_once_only_if_all_fit() {
    for (cache_size, decodes) in [(1 << 20, 100), (1 << 10, 300)] {
        let data = Numbers::new([25; 4]);
        let mut loader = loader(&data, LoaderOptions::new(8).cache_size(cache_size));
        assert_eq!((0..3).map(|_| rest(&mut loader).len()).sum::<usize>(), 300);
        assert_eq!((data.reads.load(SeqCst), data.decodes.load(SeqCst)), (4, decodes));
    }
}

#[test]
fn buckets_are_tight_and_come_in_a_mixed_order() {
    let options = LoaderOptions::new(32).policy(BucketByLength::new(50));
    let lengths = |numbers: Vec<i64>| sorted(numbers.iter().map(|number| number % 100).collect());
    let mut loader = loader(&Numbers::new([200; 48]), options);
    let batches: Vec<_> = loader.batches().map(|batch| lengths(numbers(&batch.unwrap()))).collect();
    assert!(batches.iter().all(|lengths| lengths[31] - lengths[0] <= 4));
    // Independent lengths from 0 to 99 are 33 apart on average.
    let jumps: i64 = batches.windows(2).map(|pair| (pair[0][0] - pair[1][0]).abs()).sum();
    assert!((29..38).contains(&(jumps / 299)), "{jumps}");
}

#[test]
fn loaders_that_share_tickets_make_each_batch_once_and_decode_no_other() {
    let options = LoaderOptions::new(7).shuffle_chunks(3).cache_size(0);
    let mut plain = team(&Numbers::new([10; 9]), &options, 0, 1);
    let expected: Vec<_> = std::iter::from_fn(|| step(&mut plain)).collect();

    let (data, counter) = (Numbers::new([10; 9]), Arc::new(AtomicU64::new(0)));
    let work = |threads| {
        let (mut loader, counter) = (loader(&data, options.clone().threads(threads)), counter.clone());
        loader.set_tickets(move |_| counter.fetch_add(1, SeqCst));
        std::thread::spawn(move || loader.batches().map(Result::unwrap).collect::<Vec<_>>())
    };
    let mut batches: Vec<_> = [0, 1, 3].map(work).into_iter().flat_map(|worker| worker.join().unwrap()).collect();
    batches.sort_by_key(Batch::number);
    assert!(batches.iter().map(Batch::number).eq(0..13));
    let with_noise = |batch: &Batch| numbers(batch).into_iter().zip(batch.get("noise").unwrap().to_vec()).collect();
    assert_eq!(batches.iter().map(with_noise).collect::<Vec<Vec<(i64, u64)>>>(), expected);
    assert_eq!((data.decodes.load(SeqCst), counter.load(SeqCst)), (90, 13 + 3));
}

#[test]
fn a_ticket_that_was_passed_is_an_error() {
    let mut loader = loader(&Numbers::new([10]), LoaderOptions::new(2));
    loader.set_tickets(|_| 3);
    assert_eq!(loader.next_batch().unwrap().unwrap().number(), 3);
    assert!(loader.next_batch().unwrap_err().to_string().contains("ticket of batch 3"));
}

#[test]
fn the_split_among_workers_can_change_in_mid_epoch() {
    let mut loader = loader(&Numbers::new([12]), LoaderOptions::new(4).shuffle(false).worker(0, 2).threads(2));
    assert_eq!(numbers(&loader.next_batch().unwrap().unwrap()), [0, 1]);
    loader.set_worker(3, 4).unwrap();
    assert_eq!(rest(&mut loader), [7, 11]);
    assert!(loader.set_worker(4, 4).is_err());
}
