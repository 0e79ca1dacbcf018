//! Whether two images show the same picture, judged by their thumbnails.
//!
//! The low frequencies of the DCT find candidates, as in a perceptual hash. Those alone would join different pictures of
//! one kind of thing, so a candidate is then aligned (Lucas-Kanade) and its fine detail is compared.

use std::f32::consts::PI;
use std::sync::LazyLock;

/// A thumbnail's height and width.
pub(super) const SIDE: usize = 32;
/// The DCT's frequencies along each axis.
const FREQUENCIES: usize = 8;
const QUARTER: usize = FREQUENCIES * FREQUENCIES / 4;

/// How far an alignment may move a corner, as a part of half the side.
const MAX_SHIFT: f32 = 0.45;
/// Detail below this many gray levels may be a codec's noise.
const NOISE: f32 = 2.0;
/// The least correlation of detail between copies.
const MIN_SIMILARITY: f32 = 0.68;
/// A pixel's detail is its difference from those so far away.
const REACH: usize = 2;

/// For each frequency, its cosine at each pixel.
static COSINES: LazyLock<[[f32; SIDE]; FREQUENCIES]> = LazyLock::new(|| {
    std::array::from_fn(|k| std::array::from_fn(|at| libm::cosf(PI * k as f32 * (at as f32 + 0.5) / SIDE as f32)))
});

/// The DCT's coefficients with unit length, sorted by whether mirroring in x and in y changes their sign.
#[derive(Clone)]
pub(super) struct Spectrum(pub [[f32; QUARTER]; 4]);

impl Spectrum {
    /// The cosine similarity with the other's likest mirror image, and which axes that is mirrored in.
    pub fn similarity(&self, other: &Self) -> (f32, [bool; 2]) {
        let [even, x, y, both] = std::array::from_fn(|parity| dot(&self.0[parity], &other.0[parity]));
        let (upright, inverted) = (y + (x + both).abs(), (x - both).abs() - y);
        if upright >= inverted {
            (even + upright, [x + both < 0.0, false])
        } else {
            (even + inverted, [x - both < 0.0, true])
        }
    }
}

/// Four sums at once, so that it vectorises.
fn dot<const N: usize>(a: &[f32; N], b: &[f32; N]) -> f32 {
    let (mut sums, mut at) = ([0.0; 4], 0);
    while at < N {
        sums = [
            sums[0] + a[at] * b[at],
            sums[1] + a[at + 1] * b[at + 1],
            sums[2] + a[at + 2] * b[at + 2],
            sums[3] + a[at + 3] * b[at + 3],
        ];
        at += 4;
    }
    (sums[0] + sums[2]) + (sums[1] + sums[3])
}

pub(super) struct Thumbnail {
    luma: [u8; SIDE * SIDE],
    /// The mean of red and of blue less the luma, in gray levels.
    tint: [f32; 2],
    pub spectrum: Spectrum,
}

impl Thumbnail {
    /// From `SIDE` by `SIDE` gray or RGB pixels. `None` if they are all alike.
    pub fn new(pixels: &[u8]) -> Option<Self> {
        let (mut luma, mut tint) = ([0; SIDE * SIDE], [0.0; 2]);
        for (gray, pixel) in luma.iter_mut().zip(pixels.chunks_exact(pixels.len() / (SIDE * SIDE))) {
            let [red, green, blue] = [0, pixel.len() / 2, pixel.len() - 1].map(|at| u32::from(pixel[at]));
            *gray = ((77 * red + 150 * green + 29 * blue + 128) >> 8) as u8;
            tint = [tint[0] + red as f32 - f32::from(*gray), tint[1] + blue as f32 - f32::from(*gray)];
        }
        if luma.iter().all(|&gray| gray == luma[0]) {
            return None;
        }
        let (cosines, levels) = (&*COSINES, luma.map(f32::from));
        let mut spectrum = [[0.0; QUARTER]; 4];
        for (u, across) in cosines.iter().enumerate() {
            let column: [f32; SIDE] = std::array::from_fn(|y| dot(&levels.as_chunks().0[y], across));
            for (v, down) in cosines.iter().enumerate() {
                // The lowest frequencies are strong in any picture, and the highest do not survive a crop.
                let squared = (u * u + v * v) as f32;
                let weight = squared.sqrt() / (1.0 + squared * squared / 250.0);
                spectrum[u % 2 + 2 * (v % 2)][u / 2 + v / 2 * FREQUENCIES / 2] = weight * dot(&column, down);
            }
        }
        let length = spectrum.iter().map(|quarter| dot(quarter, quarter)).sum::<f32>().sqrt().max(1.0);
        let spectrum = Spectrum(spectrum.map(|quarter| quarter.map(|value| value / length)));
        Some(Self { luma, tint: tint.map(|sum| sum / (SIDE * SIDE) as f32), spectrum })
    }

    /// Brightening scales a tint, and a gray copy has none.
    fn has_tint_of(&self, other: &Self) -> bool {
        let length = |[red, blue]: [f32; 2]| (red * red + blue * blue).sqrt();
        let (own, others) = (length(self.tint), length(other.tint));
        let difference = length([self.tint[0] - other.tint[0], self.tint[1] - other.tint[1]]);
        own.min(others) == 0.0 || difference < 10.0 + 0.5 * own.max(others)
    }

    /// How alike the two are in detail, up to 1, if they are copies.
    pub fn similarity(&self, other: &Self) -> Option<f32> {
        if !self.has_tint_of(other) {
            return None;
        }
        let (_, mirrored) = self.spectrum.similarity(&other.spectrum);
        let (own, other) = (Plane::of(self, [false; 2]), Plane::of(other, mirrored));
        let mut warp = Warp::default();
        if warp.refine(&own.halved(), &other.halved(), 6)? < 0.8 {
            return None;
        }
        warp.refine(&own, &other, 3)?;
        let (correlation, plain) = compare_detail(&own, &other, &warp);
        // A shape on a plain ground is like any other of its kind, above all once it is moved.
        let similarity = correlation - (1.2 * plain).min(0.28);
        let is_in_place = warp.largest_shift() < 1.0 / SIDE as f32;
        (similarity >= MIN_SIMILARITY && (plain < 0.45 || is_in_place)).then_some(similarity)
    }
}

/// A square of gray levels. Places in it run from -1 to 1.
struct Plane {
    side: usize,
    levels: Vec<f32>,
}

impl Plane {
    fn from_fn(side: usize, level: impl Fn(usize, usize) -> f32) -> Self {
        Self { side, levels: (0..side * side).map(|at| level(at % side, at / side)).collect() }
    }

    fn of(thumbnail: &Thumbnail, [in_x, in_y]: [bool; 2]) -> Self {
        let mirror = |at: usize, is_mirrored: bool| if is_mirrored { SIDE - 1 - at } else { at };
        Self::from_fn(SIDE, |x, y| thumbnail.luma[mirror(y, in_y) * SIDE + mirror(x, in_x)].into())
    }

    fn at(&self, x: usize, y: usize) -> f32 {
        self.levels[y * self.side + x]
    }

    fn place(&self, at: usize) -> f32 {
        (2 * at + 1) as f32 / self.side as f32 - 1.0
    }

    /// Smoothed too, so that an alignment finds its way from further off.
    fn halved(&self) -> Self {
        let halve_and_turn = |levels: &[f32], rows: usize| {
            let mut turned = Vec::with_capacity(levels.len() / 2);
            for x in (0..self.side).step_by(2) {
                let [before, after] = [x.saturating_sub(1), (x + 2).min(self.side - 1)];
                let smooth = |row: &[f32]| 0.2 * (row[before] + row[after]) + 0.3 * (row[x] + row[x + 1]);
                turned.extend(levels.chunks_exact(self.side).take(rows).map(smooth));
            }
            turned
        };
        Self { side: self.side / 2, levels: halve_and_turn(&halve_and_turn(&self.levels, self.side), self.side / 2) }
    }

    /// By bilinear interpolation. `None` outside.
    fn sample(&self, [x, y]: [f32; 2]) -> Option<f32> {
        if x.abs() > 1.0 || y.abs() > 1.0 {
            return None;
        }
        let split = |place: f32| {
            let at = ((place + 1.0) * self.side as f32 / 2.0 - 0.5).clamp(0.0, self.side as f32 - 1.001);
            (at as usize, at - at as usize as f32)
        };
        let ((left, across), (top, down)) = (split(x), split(y));
        let row = |y: usize| self.at(left, y) + across * (self.at(left + 1, y) - self.at(left, y));
        Some(row(top) + down * (row(top + 1) - row(top)))
    }
}

/// An affine map, as its difference from the identity.
#[derive(Default)]
struct Warp([f32; 6]);

impl Warp {
    fn apply(&self, x: f32, y: f32) -> [f32; 2] {
        let [a, b, c, d, e, f] = self.0;
        [x + a * x + b * y + c, y + d * x + e * y + f]
    }

    fn largest_shift(&self) -> f32 {
        let [a, b, c, d, e, f] = self.0.map(f32::abs);
        (a + b + c).max(d + e + f)
    }

    /// Moves `other` onto `own` by Gauss-Newton steps, whatever their brightness and contrast. Gives their correlation
    /// before the last step, or `None` if that takes more than a slight crop.
    fn refine(&mut self, own: &Plane, other: &Plane, steps: usize) -> Option<f32> {
        let (mut points, mut hessian) = (Vec::new(), [[0.0; 6]; 6]);
        let (margin, scale) = (own.side / 8, own.side as f32 / 4.0);
        for row in margin..own.side - margin {
            for column in margin..own.side - margin {
                let (x, y) = (own.place(column), own.place(row));
                let across = (own.at(column + 1, row) - own.at(column - 1, row)) * scale;
                let down = (own.at(column, row + 1) - own.at(column, row - 1)) * scale;
                let slopes = [across * x, across * y, across, down * x, down * y, down];
                hessian.iter_mut().zip(slopes).for_each(|(sums, slope)| add_scaled(sums, &slopes, slope));
                points.push((x, y, own.at(column, row), slopes));
            }
        }
        // Damping keeps a direction still that the picture says nothing about, as along stripes.
        let damping = 1e-3 * (hessian[2][2] + hessian[5][5]) + 1.0;
        (0..6).for_each(|at| hessian[at][at] += damping);
        let (mut correlation, mut pairs) = (0.0, Vec::with_capacity(points.len()));
        for _ in 0..steps {
            pairs.clear();
            let moved = |&(x, y, level, slopes)| Some((level, other.sample(self.apply(x, y))?, slopes));
            pairs.extend(points.iter().filter_map(moved));
            let sums = pairs.iter().fold([0.0; 2], |sums, pair| [sums[0] + pair.0, sums[1] + pair.1]);
            let [own_mean, other_mean] = sums.map(|sum| sum / pairs.len() as f32);
            let moments = Moments::of(pairs.iter().map(|pair| (pair.0 - own_mean, pair.1 - other_mean)));
            let (gain, mut gradient) = ((moments.own / moments.other).sqrt(), [0.0; 6]);
            for (level, moved, slopes) in &pairs {
                add_scaled(&mut gradient, slopes, level - own_mean - gain * (moved - other_mean));
            }
            add_scaled(&mut self.0, &solve(hessian, gradient), 1.0);
            correlation = moments.correlation();
            if !self.0.iter().all(|part| part.is_finite()) || self.largest_shift() > MAX_SHIFT {
                return None;
            }
        }
        Some(correlation)
    }
}

fn add_scaled(sums: &mut [f32; 6], values: &[f32; 6], factor: f32) {
    for at in 0..6 {
        sums[at] += factor * values[at];
    }
}

/// Gauss-Jordan elimination, which needs no pivoting for a positive definite matrix.
fn solve(mut matrix: [[f32; 6]; 6], mut right: [f32; 6]) -> [f32; 6] {
    for pivot in 0..6 {
        let (row, value) = (matrix[pivot], right[pivot]);
        for other in (0..6).filter(|&other| other != pivot) {
            let factor = -matrix[other][pivot] / row[pivot];
            add_scaled(&mut matrix[other], &row, factor);
            right[other] += factor * value;
        }
    }
    std::array::from_fn(|at| right[at] / matrix[at][at])
}

/// Sums of squares and products. They start just above zero, so that they can divide.
struct Moments {
    own: f32,
    other: f32,
    product: f32,
}

impl Moments {
    fn of(pairs: impl Iterator<Item = (f32, f32)>) -> Self {
        pairs.fold(Self { own: 1e-3, other: 1e-3, product: 0.0 }, |sums, (own, other)| Self {
            own: sums.own + own * own,
            other: sums.other + other * other,
            product: sums.product + own * other,
        })
    }

    fn correlation(&self) -> f32 {
        self.product / (self.own * self.other).sqrt()
    }
}

/// The correlation of the two planes' detail where they overlap, and the part of that area which has none.
///
/// Detail is squashed so that a faint texture counts as much as an outline: two things of one shape differ in texture.
fn compare_detail(own: &Plane, other: &Plane, warp: &Warp) -> (f32, f32) {
    let moved = Plane::from_fn(SIDE, |x, y| other.sample(warp.apply(own.place(x), own.place(y))).unwrap_or(f32::NAN));
    let detail = |plane: &Plane, x: usize, y: usize| {
        let around = plane.at(x - REACH, y) + plane.at(x + REACH, y) + plane.at(x, y - REACH) + plane.at(x, y + REACH);
        let difference = plane.at(x, y) - around / 4.0;
        difference / (difference * difference + NOISE * NOISE).sqrt()
    };
    let places = (REACH..SIDE - REACH).flat_map(|y| (REACH..SIDE - REACH).map(move |x| (x, y)));
    let pairs = places.map(|(x, y)| (detail(own, x, y), detail(&moved, x, y))).filter(|pair| !pair.1.is_nan());
    let pairs = Vec::from_iter(pairs);
    let plain = pairs.iter().filter(|(own, other)| own.abs().max(other.abs()) < 0.1).count();
    (Moments::of(pairs.iter().copied()).correlation(), plain as f32 / pairs.len().max(1) as f32)
}
