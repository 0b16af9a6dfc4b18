//! The macros that declare C's types and constants. In a test build they also list what they
//! declare, so that the check against the C header leaves nothing out.

/// Declares a module's structures and unions. A type that has no name in C says where it occurs, as
/// in `struct ibv_send_wr_ud in ibv_send_wr.wr.ud`.
macro_rules! types {
    ($(
        $(#[$attribute:meta])*
        $kind:ident $name:ident $(in $outer:ident $(.$member:ident)+)? {
            $($(#[$field_attribute:meta])* $field:ident: $type:ty,)*
        }
    )*) => {
        $(
            $(#[$attribute])*
            #[repr(C)]
            #[derive(Clone, Copy, zerocopy::FromZeros, zerocopy::Immutable)]
            pub $kind $name {
                $($(#[$field_attribute])* pub $field: $type,)*
            }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    zerocopy::FromZeros::new_zeroed()
                }
            }
        )*

        #[cfg(test)]
        pub(super) const TYPES: &[super::header_check::Type] = &[$(
            super::header_check::Type {
                name: concat!(stringify!($kind), " ", stringify!($name)),
                place: &[$(stringify!($outer), $(stringify!($member)),+)?],
                size: size_of::<$name>(),
                alignment: align_of::<$name>(),
                fields: &[$(
                    (stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),
                )*],
            },
        )*];
    };
}

/// Declares a module's constants, in groups that share a type.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, i64)] = &[$($((stringify!($name), $name as i64),)*)*];
    };
}

pub(super) use {constants, types};
