//! A type for each command.

/// Declares commands: the type, its reply, and the request made from its fields.
macro_rules! commands {
    ($(
        $(#[$meta:meta])*
        $name:ident $(<$life:lifetime>)? $({ $($(#[$doc:meta])* $field:ident: $ty:ty,)* })?
            -> $reply:ty = $request:expr;
    )*) => {$(
        commands!(@type $(#[$meta])* $name $(<$life>)? $({ $($(#[$doc])* $field: $ty,)* })?);

        impl $(<$life>)? crate::Command for $name $(<$life>)? {
            type Reply = $reply;

            fn request(&self) -> crate::Request<'_> {
                $(let Self { $($field),* } = *self;)?
                $request
            }
        }
    )*};
    (@type $(#[$meta:meta])* $name:ident) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name;
    };
    (@type $(#[$meta:meta])* $name:ident $(<$life:lifetime>)?
        { $($(#[$doc:meta])* $field:ident: $ty:ty,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name $(<$life>)? { $($(#[$doc])* pub $field: $ty,)* }
    };
}

mod bring_up;
mod ports;
mod resources;

pub use bring_up::*;
pub use ports::*;
pub use resources::*;
