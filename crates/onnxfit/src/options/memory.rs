//! `--memory-limit`, as every command keeps to it.

use onnxfit_data::LoaderOptions;
use onnxfit_runtime::memory::{Bytes, MemoryBudget, MemoryLimit, resident_bytes};

use crate::EvalOptions;

const ADVICE: &str = "lower --batch-size or --image-size, or raise --memory-limit";
/// For what is too small to count one by one: threads' stacks and scratch, plans, an image that is being decoded.
const SLACK_BYTES: usize = 32 << 20;
/// That covers so many threads. Each further one has scratch of its own, as large as a core's cache or two.
const COVERED_THREADS: usize = 16;
const THREAD_BYTES: usize = 2 << 20;
/// Data that is read once needs room only to read ahead. A fixed size keeps the need that a refusal names true.
const ONE_PASS_CACHE_BYTES: usize = 32 << 20;
/// By default a training loader's cache takes at most one part in so many of the limit.
const PARTS_PER_CACHE: usize = 8;

impl EvalOptions {
    pub(crate) fn slack_bytes(&self) -> usize {
        let threads = self.threads.unwrap_or_else(onnxfit_cpu::physical_cores);
        // Scratch that is resident already would count twice, and by chance: it depends on which threads got tasks.
        let taken = onnxfit_cpu::scratch_bytes().min(threads * THREAD_BYTES);
        SLACK_BYTES + threads.saturating_sub(COVERED_THREADS) * THREAD_BYTES - taken
    }

    pub(crate) fn limit(&self) -> MemoryLimit {
        self.shared_limit.unwrap_or(MemoryLimit { bytes: self.memory_limit, processes: 1, advice: ADVICE })
    }

    fn cache_bytes(&self, share: usize) -> usize {
        let usual = self
            .shared_limit
            .map_or(ONE_PASS_CACHE_BYTES, |_| LoaderOptions::DEFAULT_CACHE_SIZE.min(share / PARTS_PER_CACHE));
        self.cache_size.unwrap_or(usual)
    }

    /// For a session that runs beside one loader.
    pub(crate) fn budget(&self) -> MemoryBudget {
        let limit = self.limit();
        MemoryBudget::new(limit, self.slack_bytes() + self.cache_bytes(limit.share()))
    }

    /// Sizes the loader's cache, and has it refuse a batch that would pass the limit.
    pub(crate) fn within_limit(&self, loader: LoaderOptions) -> LoaderOptions {
        let (limit, held) = (self.limit(), resident_bytes());
        let share = limit.share();
        loader.cache_size(self.cache_bytes(share)).room(
            share.saturating_sub(held).max(SLACK_BYTES),
            move |samples, bytes| {
                limit
                    .refusal(held + bytes, &format!(" just to hold a batch of {samples} ({})", Bytes(bytes)))
                    .to_string()
            },
        )
    }
}
