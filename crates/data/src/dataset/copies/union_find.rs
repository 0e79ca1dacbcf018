//! Disjoint sets of samples.

#[derive(Clone)]
pub(in crate::dataset) struct UnionFind {
    parents: Vec<u32>,
    sizes: Vec<u32>,
}

impl UnionFind {
    pub fn new(count: usize) -> Self {
        Self { parents: (0..count as u32).collect(), sizes: vec![1; count] }
    }

    /// The sample that stands for this one's set. Union by size keeps the way there short.
    pub fn root(&self, mut sample: u32) -> u32 {
        while self.parents[sample as usize] != sample {
            sample = self.parents[sample as usize];
        }
        sample
    }

    pub fn size(&self, sample: u32) -> usize {
        self.sizes[self.root(sample) as usize] as usize
    }

    /// Whether the two were apart.
    pub fn join(&mut self, [a, b]: [u32; 2]) -> bool {
        let [a, b] = [a, b].map(|sample| self.root(sample) as usize);
        let (large, small) = if self.sizes[a] >= self.sizes[b] { (a, b) } else { (b, a) };
        if a != b {
            self.parents[small] = large as u32;
            self.sizes[large] += self.sizes[small];
        }
        a != b
    }
}
