//! The segments before the scan (ITU-T T.81, annex B).

use crate::huffman::Codes;

const SOF_BASELINE: u8 = 0xc0;
const SOF_EXTENDED: u8 = 0xc1;
const DHT: u8 = 0xc4;
const SOS: u8 = 0xda;
const DQT: u8 = 0xdb;
const DRI: u8 = 0xdd;
const APP0: u8 = 0xe0;
const APP14: u8 = 0xee;
const APP15: u8 = 0xef;
const COM: u8 = 0xfe;
const MAX_BLOCKS_IN_MCU: usize = 10;

/// A file whose header has been read.
pub struct Jpeg<'a> {
    pub(crate) height: usize,
    pub(crate) width: usize,
    pub(crate) components: Vec<Component<'a>>,
    /// The MCUs between restart markers, or 0.
    pub(crate) restart_interval: usize,
    /// From the start of the entropy-coded data to the end of the file.
    pub(crate) scan: &'a [u8],
}

pub(crate) struct Component<'a> {
    /// Its blocks down and across an MCU.
    pub sampling: [usize; 2],
    /// In zigzag order.
    pub quantisation: &'a [u8; 64],
    pub dc: Codes<'a>,
    pub ac: Codes<'a>,
}

/// What the segments so far have defined.
#[derive(Default)]
struct Segments<'a> {
    frame: Option<&'a [u8]>,
    quantisation: [Option<&'a [u8; 64]>; 4],
    /// For DC and for AC.
    codes: [[Option<Codes<'a>>; 4]; 2],
    restart_interval: usize,
    /// Whether Adobe's segment says that the colours are not YCbCr.
    has_no_transform: bool,
}

impl<'a> Jpeg<'a> {
    /// `None` unless the header is sound, and of a kind that this crate takes.
    pub fn open(file: &'a [u8]) -> Option<Self> {
        let (mut rest, mut segments) = (file.strip_prefix(&[0xff, 0xd8])?, Segments::default());
        loop {
            let &[0xff, marker, high, low, ref after @ ..] = rest else { return None };
            let (mut body, next) = after.split_at_checked(number([high, low]).checked_sub(2)?)?;
            match marker {
                SOF_BASELINE | SOF_EXTENDED if segments.frame.is_none() => segments.frame = Some(body),
                DQT => {
                    // A table of 16 bits has a slot that is out of range.
                    while let Some(&slot) = body.split_off_first() {
                        *segments.quantisation.get_mut(usize::from(slot))? = body.first_chunk();
                        body = body.get(64..)?;
                    }
                }
                DHT => {
                    while let Some(&slot) = body.split_off_first() {
                        let [class, slot] = nibbles(slot);
                        *segments.codes.get_mut(class)?.get_mut(slot)? = Some(Codes::split_off(&mut body)?);
                    }
                }
                DRI => segments.restart_interval = number(body.try_into().ok()?),
                APP14 if body.starts_with(b"Adobe") => segments.has_no_transform |= body.get(11) != Some(&1),
                APP0..=APP15 | COM => {}
                SOS => return segments.with_scan(body, next),
                _ => return None,
            }
            rest = next;
        }
    }

    /// The number of rows, as stored and at full scale.
    pub fn height(&self) -> usize {
        self.height
    }

    /// The number of columns, as stored and at full scale.
    pub fn width(&self) -> usize {
        self.width
    }

    /// 1 for gray, 3 for RGB.
    pub fn channels(&self) -> usize {
        self.components.len()
    }

    /// The blocks down and across an MCU, of the component that has most.
    pub(crate) fn sampling(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.components.iter().map(|component| component.sampling[axis]).fold(1, usize::max))
    }

    /// The MCUs down and across the image.
    pub(crate) fn mcus(&self) -> [usize; 2] {
        let [down, across] = self.sampling();
        [self.height.div_ceil(8 * down), self.width.div_ceil(8 * across)]
    }
}

impl<'a> Segments<'a> {
    fn with_scan(&self, header: &[u8], scan: &'a [u8]) -> Option<Jpeg<'a>> {
        let &[8, h1, h0, w1, w0, count @ (1 | 3), ref in_frame @ ..] = self.frame? else { return None };
        let &[scanned, ref in_scan @ .., 0, 63, 0] = header else { return None };
        let ((in_frame, []), (in_scan, [])) = (in_frame.as_chunks::<3>(), in_scan.as_chunks::<2>()) else {
            return None;
        };
        let is_rgb = self.has_no_transform || in_frame.iter().map(|own| own[0].to_ascii_uppercase()).eq(*b"RGB");
        if [scanned.into(), in_frame.len(), in_scan.len()] != [usize::from(count); 3] || (count == 3 && is_rgb) {
            return None;
        }
        let component = |(&[id, sampling, slot], &[scanned, slots]): (&[u8; 3], &[u8; 2])| {
            let ([across @ 1..=4, down @ 1..=4], [dc, ac]) = (nibbles(sampling), nibbles(slots)) else { return None };
            (id == scanned).then_some(Component {
                // A lone component is not interleaved, whatever its factors say.
                sampling: if count == 1 { [1, 1] } else { [down, across] },
                quantisation: (*self.quantisation.get(usize::from(slot))?)?,
                dc: (*self.codes[0].get(dc)?)?,
                ac: (*self.codes[1].get(ac)?)?,
            })
        };
        let components = in_frame.iter().zip(in_scan).map(component).collect::<Option<_>>()?;
        let (height, width) = (number([h1, h0]), number([w1, w0]));
        let jpeg = Jpeg { height, width, components, restart_interval: self.restart_interval, scan };
        let ([down, across], factors) = (jpeg.sampling(), || jpeg.components.iter().map(|own| own.sampling));
        let is_taken = height.min(width) > 0
            && factors().all(|[v, h]| down % v == 0 && across % h == 0)
            && factors().map(|[v, h]| v * h).sum::<usize>() <= MAX_BLOCKS_IN_MCU;
        is_taken.then_some(jpeg)
    }
}

fn number(bytes: [u8; 2]) -> usize {
    u16::from_be_bytes(bytes).into()
}

fn nibbles(byte: u8) -> [usize; 2] {
    [byte >> 4, byte & 15].map(usize::from)
}
