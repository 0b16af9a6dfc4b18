//! Where programs look for sysfs.

use std::env;
use std::ffi::{CString, c_char};
use std::os::unix::ffi::OsStringExt;
use std::sync::LazyLock;

use crate::export::export;

static PATH: LazyLock<CString> = LazyLock::new(|| {
    // SAFETY: `getauxval` accepts any key.
    let privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    // A set-user-ID program must not let its caller choose the files that it reads.
    let chosen = env::var_os("SYSFS_PATH").filter(|_| !privileged);
    let mut path = chosen.unwrap_or_else(|| "/sys".into()).into_vec();
    while path.pop_if(|byte| *byte == b'/').is_some() {}
    CString::new(path).expect("an environment variable holds no NUL")
});

export! {
    /// Returns `SYSFS_PATH` from the environment, or else `/sys`, without a trailing slash.
    "IBVERBS_1.0" unsafe fn ibv_get_sysfs_path() -> *const c_char {
        PATH.as_ptr()
    }
}
