//! Boxes and their overlaps.

/// A box as x1, y1, x2, y2.
pub type Corners = [f32; 4];

/// A true object.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Object {
    /// The index of its class.
    pub class: usize,
    /// Its box.
    pub corners: Corners,
}

/// A box as its centre's x and y, its width and its height.
pub fn centred([left, top, right, bottom]: Corners) -> [f32; 4] {
    [left.midpoint(right), top.midpoint(bottom), right - left, bottom - top]
}

/// The probability that a logit stands for.
pub fn sigmoid(logit: f32) -> f32 {
    (1.0 + (-logit).exp()).recip()
}

fn area([left, top, right, bottom]: Corners) -> f32 {
    (right - left).max(0.0) * (bottom - top).max(0.0)
}

fn shared_area(a: Corners, b: Corners) -> f32 {
    area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])])
}

/// Intersection over union.
pub fn iou(a: Corners, b: Corners) -> f32 {
    let shared = shared_area(a, b);
    if shared > 0.0 { shared / (area(a) + area(b) - shared) } else { 0.0 }
}

/// [`iou`], less the share of the box around both that neither covers.
pub fn generalized_iou(a: Corners, b: Corners) -> f32 {
    let shared = shared_area(a, b);
    let union = area(a) + area(b) - shared;
    let hull = area([a[0].min(b[0]), a[1].min(b[1]), a[2].max(b[2]), a[3].max(b[3])]);
    shared / union - (hull - union) / hull
}

/// [`iou`], less terms for the distance of the centres and the difference in shape (Zheng et al., 2020).
pub fn complete_iou(a: Corners, b: Corners) -> f32 {
    const EPSILON: f32 = 1e-7;
    let ([x, y, width, height], [other_x, other_y, other_width, other_height]) = (centred(a), centred(b));
    let (height, other_height, shared) = (height + EPSILON, other_height + EPSILON, shared_area(a, b));
    let iou = shared / (width * height + other_width * other_height - shared + EPSILON);
    let diagonal = (a[2].max(b[2]) - a[0].min(b[0])).powi(2) + (a[3].max(b[3]) - a[1].min(b[1])).powi(2) + EPSILON;
    let shape = (std::f32::consts::FRAC_2_PI * ((other_width / other_height).atan() - (width / height).atan())).powi(2);
    iou - ((other_x - x).powi(2) + (other_y - y).powi(2)) / diagonal - shape * shape / (1.0 - iou + shape + EPSILON)
}
