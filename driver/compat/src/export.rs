//! The boundary with C: symbol versions, the ways of reporting a failure, panics and cancellation.
//!
//! libibverbs reports failures in four ways. A function in `export!` or `callback!` chooses one by
//! its return type, and its body uses `?` as any Rust function does. Each way also sets `errno`.
//!
//! | Return type | C sees on success | C sees on failure |
//! |---|---|---|
//! | [`OrNull<T>`] | the pointer | null |
//! | [`OrErrno`] | 0 | the error's number |
//! | [`OrMinusOne`], [`LongOrMinusOne`] | the value | -1 |
//! | [`OrNegatedErrno`] | the value | the error's number, negated |
//!
//! A function that cannot fail returns an integer, a constant pointer or nothing. A panic counts as
//! a failure with `EIO`.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{mem, ptr};

pub use rustix::io::Errno;

/// The result of a function that returns null when it fails.
pub type OrNull<T> = Result<*mut T, Errno>;
/// The result of a function that returns 0, or the error's number.
pub type OrErrno = Result<(), Errno>;
/// The result of a function that returns -1 when it fails.
pub type OrMinusOne = Result<c_int, Errno>;
/// The result of a function that returns a 64-bit size or offset, or -1 when it fails.
pub type LongOrMinusOne = Result<i64, Errno>;
/// The result of a function that returns a count, or the error's number negated.
pub type OrNegatedErrno = Result<isize, Errno>;

/// A Rust return type that has a form in C.
pub trait Outcome {
    /// The type that C sees.
    type C;

    /// Separates a success, in its C form, from a failure.
    fn into_result(self) -> Result<Self::C, Errno>;

    /// Returns the value that tells C of a failure.
    fn failure(error: Errno) -> Self::C;
}

macro_rules! outcomes {
    ($($(<$T:ident>)? for $rust:ty => $c:ty, $into_result:expr, $failure:expr;)*) => {$(
        impl$(<$T>)? Outcome for $rust {
            type C = $c;

            #[inline(always)]
            fn into_result(self) -> Result<$c, Errno> {
                $into_result(self)
            }

            fn failure(error: Errno) -> $c {
                $failure(error)
            }
        }
    )*};
}

outcomes! {
    <T> for OrNull<T> => *mut T, |result| result, |_| ptr::null_mut();
    for OrErrno => c_int, |result: Self| result.map(|()| 0), Errno::raw_os_error;
    for OrMinusOne => c_int, |result| result, |_| -1;
    for LongOrMinusOne => i64, |result| result, |_| -1;
    for OrNegatedErrno => isize, |result| result, |error: Errno| -error.raw_os_error() as isize;
    <T> for *const T => *const T, Ok, |_| ptr::null();
    for c_int => c_int, Ok, |_| -1;
    for u32 => u32, Ok, |_| 0;
    for u64 => u64, Ok, |_| 0;
    for () => (), Ok, |_| ();
}

/// Runs the body of a function that C has called, and turns its result or its panic into what C
/// expects.
///
/// `pthread_cancel` is put off meanwhile. It would unwind from a `close` or a sleep inside the body,
/// and glibc aborts the process when that unwinding is caught.
#[inline(always)]
pub(crate) fn guard<R: Outcome>(body: impl FnOnce() -> R) -> R::C {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    // Restoring the state unwinds if the thread has asked for asynchronous cancellation.
    unsafe extern "C-unwind" {
        safe fn pthread_setcancelstate(state: c_int, earlier: &mut c_int) -> c_int;
    }
    let mut earlier = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut earlier);
    let result = data_path_guard(body);
    pthread_setcancelstate(earlier, &mut 0);
    result
}

/// Like [`guard`], for a body that reaches no cancellation point. A success costs nothing more than
/// the body does.
#[inline(always)]
pub(crate) fn data_path_guard<R: Outcome>(body: impl FnOnce() -> R) -> R::C {
    match catch_unwind(AssertUnwindSafe(|| body().into_result())) {
        Ok(Ok(value)) => value,
        Ok(Err(error)) => fail::<R>(error),
        Err(payload) => {
            // The panic hook has already printed the message. Dropping the payload could panic
            // again, and nothing would catch that.
            mem::forget(payload);
            fail::<R>(Errno::IO)
        }
    }
}

#[cold]
fn fail<R: Outcome>(error: Errno) -> R::C {
    errno::set_errno(errno::Errno(error.raw_os_error()));
    R::failure(error)
}

/// Defines functions that C calls through a pointer, such as those of `ibv_context_ops`. They are
/// written as in `export!`, without the version node. A first line of `in data_path_guard;` takes
/// that in place of [`guard`].
macro_rules! callback {
    (in $guard:ident; $(
        $(#[$attribute:meta])*
        $visibility:vis unsafe fn $name:ident($($argument:tt: $type:ty),* $(,)?)
        $(-> $outcome:ty)? $body:block
    )*) => {$(
        $(#[$attribute])*
        ///
        /// # Safety
        ///
        /// The arguments must be as libibverbs requires for the same call.
        $visibility unsafe extern "C" fn $name($($argument: $type),*)
            $(-> <$outcome as $crate::export::Outcome>::C)?
        {
            $crate::export::$guard(move || $(-> $outcome)? { $body })
        }
    )*};
    ($($functions:tt)*) => {
        $crate::export::callback! { in guard; $($functions)* }
    };
}

/// Defines functions that the library exports, each after the name of its version node:
///
/// ```text
/// export! {
///     /// Frees a protection domain.
///     "IBVERBS_1.1" unsafe fn ibv_dealloc_pd(pd: *mut ibv_pd) -> OrErrno { ... }
/// }
/// ```
macro_rules! export {
    ($(
        $(#[$attribute:meta])*
        $node:literal unsafe fn $name:ident $arguments:tt $(-> $outcome:ty)? $body:block
    )*) => {$(
        $crate::export::callback! {
            $(#[$attribute])*
            #[unsafe(no_mangle)]
            pub unsafe fn $name $arguments $(-> $outcome)? $body
        }
        $crate::export::version!($node, $name);
    )*};
}

/// Puts a symbol in a version node. The directive works only in the object file that defines the
/// symbol, so this must be used in the symbol's own module.
macro_rules! version {
    ($node:literal, $name:ident) => {
        std::arch::global_asm!(concat!(
            ".symver ",
            stringify!($name),
            ", ",
            stringify!($name),
            "@@@",
            $node
        ));
    };
}

pub(crate) use {callback, export, version};

#[cfg(test)]
mod tests {
    use super::*;

    /// Calls a function with `body` through the C ABI, and gives its result and `errno`.
    macro_rules! call {
        ($outcome:ty, $body:expr) => {{
            callback! {
                /// The function under test.
                unsafe fn function() -> $outcome { $body }
            }
            errno::set_errno(errno::Errno(0));
            // SAFETY: The function takes no arguments.
            (unsafe { function() }, errno::errno().0)
        }};
    }

    #[test]
    fn a_success_leaves_errno_alone() {
        assert_eq!(call!(OrNull<u8>, Ok(ptr::dangling_mut())), (ptr::dangling_mut(), 0));
        assert_eq!(call!(OrErrno, Ok(())), (0, 0));
        assert_eq!(call!(OrMinusOne, Ok(7)), (7, 0));
        assert_eq!(call!(OrNegatedErrno, Ok(7)), (7, 0));
    }

    #[test]
    fn a_failure_follows_the_convention_of_the_return_type() {
        assert_eq!(call!(OrNull<u8>, Err(Errno::INVAL)), (ptr::null_mut(), libc::EINVAL));
        assert_eq!(call!(OrErrno, Err(Errno::INVAL)), (libc::EINVAL, libc::EINVAL));
        assert_eq!(call!(OrMinusOne, Err(Errno::INVAL)), (-1, libc::EINVAL));
        assert_eq!(call!(OrNegatedErrno, Err(Errno::INVAL)), (-22, libc::EINVAL));
    }

    #[test]
    fn a_panic_is_a_failure_with_eio() {
        assert_eq!(call!(OrNull<u8>, panic!()), (ptr::null_mut(), libc::EIO));
        assert_eq!(call!(OrErrno, panic!()), (libc::EIO, libc::EIO));
        assert_eq!(call!(OrMinusOne, panic!()), (-1, libc::EIO));
        assert_eq!(call!(OrNegatedErrno, panic!()), (-5, libc::EIO));
        assert_eq!(call!(*const u8, panic!()), (ptr::null(), libc::EIO));
        assert_eq!(call!(u64, panic!()), (0, libc::EIO));
        assert_eq!(call!((), panic!()), ((), libc::EIO));
    }
}
