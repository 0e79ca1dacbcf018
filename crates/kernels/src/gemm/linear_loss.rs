//! A dense layer and the cross-entropy of its logits, a chunk of rows at a time. Ignored rows cost nothing.

use onnxfit_threads::nth_part;

use super::tile::LINE;
use crate::reduce::add_rows;
use crate::{Cpu, CrossEntropy, Direction, Epilogue, Gemm, Gradient, Isa, Matrix, OutOfRange, WeightGradient};

/// The most rows in a chunk. Each chunk reads all the weights, and if they train, reads and writes their gradient.
const CHUNK_ROWS: usize = 192;
const TRAINED_CHUNK_ROWS: usize = 384;

/// The sizes of such a loss, of which none may be zero.
#[derive(Clone, Copy, Debug)]
pub struct LinearCrossEntropy {
    /// The loss of the logits.
    pub loss: CrossEntropy,
    /// The rows and the columns of the layer's input, which is row-major.
    pub shape: [usize; 2],
    /// The strides of the `[inputs, classes]` weights, unless they are packed.
    pub strides: Option<[usize; 2]>,
    /// Whether the weights get a gradient.
    pub trains_weights: bool,
}

/// The gradient of each row's loss, and room for those of the operands that are wanted.
#[allow(missing_docs)]
pub struct LinearGradients<'a> {
    pub loss: &'a [f32],
    pub input: Option<&'a mut [f32]>,
    /// Packed if the weights are, transposed if their first stride is 1, and else row-major.
    pub weights: Option<&'a mut [f32]>,
    pub bias: Option<&'a mut [f32]>,
}

impl LinearCrossEntropy {
    fn chunk(&self) -> usize {
        self.shape[0].min(if self.trains_weights { TRAINED_CHUNK_ROWS } else { CHUNK_ROWS })
    }

    /// Between rows of logits. Vocabularies are often multiples of a cache's size, which would put a column in one set.
    fn stride(&self) -> usize {
        (self.loss.classes.div_ceil(LINE) | 1) * LINE
    }

    /// The floats of a chunk's logits, of its inputs or their gradient, and of its products' own workspace.
    fn lens(&self, isa: Isa) -> [usize; 3] {
        let [logits, inputs] = [self.stride(), self.shape[1].next_multiple_of(LINE)].map(|len| self.chunk() * len);
        [logits, inputs, if isa.is_bf16() { logits.max(inputs) } else { self.stride() }]
    }

    /// The floats of workspace that [`Self::run`] needs.
    pub fn workspace_len(&self, isa: Isa) -> usize {
        self.lens(isa).iter().sum()
    }

    /// Computes the loss of each row, and any gradients.
    pub fn run(
        &self,
        cpu: &mut Cpu,
        ([input, weights], bias): ([&[f32]; 2], Option<&[f32]>),
        targets: &[i64],
        workspace: &mut [f32],
        (losses, mut gradients): (&mut [f32], Option<LinearGradients>),
    ) -> Result<(), OutOfRange> {
        self.loss.check_targets(targets)?;
        let (isa, classes, width, stride) = (cpu.isa(), self.loss.classes, self.shape[1], self.stride());
        let (logits, workspace) = workspace.split_at_mut(self.lens(isa)[0]);
        let (gathered, workspace) = workspace.split_at_mut(self.lens(isa)[1]);
        let counted = Vec::from_iter((0..targets.len()).filter(|&row| targets[row] != self.loss.ignored));
        losses.fill(0.0);
        if let Some(LinearGradients { input, weights, bias, .. }) = &mut gradients {
            let sums =
                [input.as_deref_mut(), bias.as_deref_mut(), weights.as_deref_mut().filter(|_| counted.is_empty())];
            sums.into_iter().flatten().for_each(|sums| cpu.zero(sums));
        }
        let chunks = counted.len().div_ceil(self.chunk());
        for chunk in 0..chunks {
            let rows = &counted[nth_part(counted.len(), chunks, chunk)];
            let (logits, gathered) = (&mut logits[..rows.len() * stride], &mut gathered[..rows.len() * width]);
            for (&row, to) in rows.iter().zip(gathered.chunks_exact_mut(width)) {
                to.copy_from_slice(&input[row * width..][..width]);
            }
            let inputs = Matrix { shape: [rows.len(), width], strides: [width, 1] };
            let (forward, epilogue) =
                (self.product(isa, inputs, Direction::Forward), Epilogue { bias, ..Epilogue::default() });
            forward.with_row_stride(stride).run(cpu, [gathered, weights], epilogue, workspace, logits);
            let dloss = gradients.as_ref().map(|gradients| gradients.loss);
            self.loss.in_place(cpu, (logits, stride), rows, targets, dloss, losses);

            let Some(gradients) = &mut gradients else { continue };
            let slopes = Matrix { shape: [rows.len(), classes], strides: [stride, 1] };
            if let Some(sums) = &mut gradients.bias {
                add_rows(isa, logits, stride, rows.len(), &mut workspace[..classes]);
                sums.iter_mut().zip(&*workspace).for_each(|(sum, own)| *sum += own);
            }
            if let Some(sums) = &mut gradients.weights {
                self.add_weight_gradient(cpu, [(inputs, gathered), (slopes, logits)], workspace, sums, chunk > 0);
            }
            if let Some(all) = &mut gradients.input {
                let backward = self.product(isa, slopes, Direction::Backward);
                backward.run(cpu, [logits, weights], Epilogue::default(), workspace, gathered);
                for (&row, from) in rows.iter().zip(gathered.chunks_exact(width)) {
                    all[row * width..][..width].copy_from_slice(from);
                }
            }
        }
        Ok(())
    }

    /// `left` times the weights or, backward, times their transpose.
    fn product(&self, isa: Isa, left: Matrix, direction: Direction) -> Gemm {
        let (shape, is_forward) = ([self.shape[1], self.loss.classes], direction == Direction::Forward);
        let Some(strides) = self.strides else {
            return Gemm::dense(isa, left, shape[usize::from(is_forward)], direction);
        };
        let weights = Matrix { shape, strides };
        Gemm::batched(isa, left, if is_forward { weights } else { weights.transposed() }, &[[0, 0]])
    }

    fn add_weight_gradient(
        &self,
        cpu: &mut Cpu,
        mut factors: [(Matrix, &[f32]); 2],
        workspace: &mut [f32],
        sums: &mut [f32],
        has_begun: bool,
    ) {
        let Some(strides) = self.strides else {
            let ([(inputs, x), (slopes, dy)], to) = (factors, if has_begun { Gradient::Add } else { Gradient::Store });
            return WeightGradient::dense(cpu.isa(), inputs, slopes).run(cpu, x, dy, workspace, to(sums));
        };
        if strides[0] == 1 {
            factors.reverse();
        }
        let [(left, x), (right, y)] = factors;
        let product = Gemm::batched(cpu.isa(), left.transposed(), right, &[[0, 0]]);
        product.adding(has_begun).run(cpu, [x, y], Epilogue::default(), workspace, sums);
    }
}
