//! Macros that wrap a CPU's intrinsics as methods of a vector.

/// Methods whose bodies are intrinsics.
macro_rules! methods {
    ($($(@$unsafety:tt)? fn $name:ident($($args:tt)*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        $($unsafety)? fn $name($($args)*) -> $result {
            // SAFETY: a vector exists only on a CPU with its instructions, and callers vouch for their pointers.
            unsafe { $body }
        }
    )*};
}
pub(super) use methods;

macro_rules! operators {
    ($vector:ident: $($trait:ident $method:ident $intrinsic:ident),*) => {$(
        impl $trait for $vector {
            type Output = Self;
            methods! { fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) } }
        }
    )*};
}
pub(super) use operators;
