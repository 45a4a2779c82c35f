//! Macros that declare part of the interface, and list it for the test that compares it with the
//! real headers.

/// Declares constants under their C names, in groups of one type.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, i128)] = &[$($((stringify!($name), $name as i128),)*)*];
    };
}
pub(super) use constants;

/// Declares C structures. `<=` in place of `=` marks one that later versions extend, of which we
/// use only the start. A parameter must be called `T`.
macro_rules! structures {
    ($(
        $name:ident $(<$t:ident>)? $(= $whole:ident)? $(<= $start:ident)?
        { $($field:ident: $type:ty,)* }
    )*) => {
        $(
            #[allow(dead_code, reason = "some are only checked, or only read by C")]
            #[repr(C)]
            pub struct $name $(<$t: 'static>)? {
                $(pub $field: $type,)*
            }

            impl $(<$t>)? Clone for $name $(<$t>)? {
                fn clone(&self) -> Self {
                    *self
                }
            }

            impl $(<$t>)? Copy for $name $(<$t>)? {}
        )*

        #[cfg(test)]
        pub(super) const LAYOUTS: &[super::declare::Layout] = {
            #[allow(dead_code, reason = "not every structure has a parameter")]
            type T = ();
            &[$({
                type This = $name $(<$t>)?;
                super::declare::Layout {
                    name: concat!("struct ", stringify!($($whole)? $($start)?)),
                    size: size_of::<This>(),
                    extensible: !stringify!($($start)?).is_empty(),
                    fields: &[$(
                        (stringify!($field), std::mem::offset_of!(This, $field), size_of::<$type>()),
                    )*],
                }
            },)*]
        };
    };
}
pub(super) use structures;

/// A structure as we declare it. A field is its name, offset and size.
#[cfg(test)]
pub struct Layout {
    pub name: &'static str,
    pub size: usize,
    pub extensible: bool,
    pub fields: &'static [(&'static str, usize, usize)],
}
