//! Checks every declaration against `<infiniband/verbs.h>` and `<rdma/rdma_cma.h>`, by way of a C
//! program.
//!
//! `MTHCA_RDMA_CORE` may name a directory to use in place of `/`, in which another release of
//! Debian's packages is unpacked.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use super::{
    address, cm, completion, context, device, event, extended, memory, port, queue, request,
};

/// What Rust makes of a structure or a union.
#[derive(Clone, Copy)]
pub(super) struct Type {
    /// The name, after `struct` or `union`.
    pub name: &'static str,
    /// For a type that has no name in C, a structure and the members that lead from it to the type.
    pub place: &'static [&'static str],
    pub size: usize,
    pub alignment: usize,
    /// The name, offset and size of each field.
    pub fields: &'static [(&'static str, usize, usize)],
}

const TYPES: [&[Type]; 11] = [
    address::TYPES,
    cm::TYPES,
    completion::TYPES,
    context::TYPES,
    device::TYPES,
    event::TYPES,
    extended::TYPES,
    memory::TYPES,
    port::TYPES,
    queue::TYPES,
    request::TYPES,
];

const CONSTANTS: [&[(&str, i64)]; 10] = [
    address::CONSTANTS,
    cm::CONSTANTS,
    completion::CONSTANTS,
    device::CONSTANTS,
    event::CONSTANTS,
    extended::CONSTANTS,
    memory::CONSTANTS,
    port::CONSTANTS,
    queue::CONSTANTS,
    request::CONSTANTS,
];

const PRELUDE: &str = r#"
#include <stdio.h>

static int failed;

static void check(const char *what, long long in_c, long long in_rust) {
    if (in_c != in_rust) {
        printf("%s is %lld in C and %lld in Rust\n", what, in_c, in_rust);
        failed = 1;
    }
}

static int nonzero_bytes(const void *start, size_t length) {
    int count = 0;
    while (length--)
        count += ((const char *)start)[length] != 0;
    return count;
}
"#;

/// Returns the C statement that compares an expression with Rust's value for it.
fn check(what: &str, expression: &str, value: impl std::fmt::Display) -> String {
    format!("check(\"{what}\", {expression}, {value});\n")
}

/// Returns a block of C that checks one type.
fn check_type(declared: &Type) -> String {
    let Type { name, place, size, alignment, fields } = *declared;
    let (c_type, c_size) = match place {
        // The header does not define the old structure, which is the start of the new one.
        [] if name == "struct _compat_ibv_port_attr" => {
            ("struct ibv_port_attr".to_owned(), "offsetof(T, port_cap_flags2)")
        }
        [] => (name.to_owned(), "sizeof(T)"),
        [outer, members @ ..] => {
            (format!("typeof(((struct {outer} *)0)->{})", members.join(".")), "sizeof(T)")
        }
    };
    let mut block = format!("{{\ntypedef {c_type} T;\n");
    block += &check(&format!("the size of {name}"), c_size, size);
    block += &check(&format!("the alignment of {name}"), "_Alignof(T)", alignment);

    // A field that Rust lacks could hide in Rust's padding, and change no size or offset. So the
    // program fills all of C's fields, clears those that Rust has, and counts what is left.
    block += "T value;\nmemset(&value, 0xff, sizeof value);\n__builtin_clear_padding(&value);\n";
    for (field, offset, size) in fields {
        let field = field.trim_start_matches("r#");
        let what = format!("{name}'s {field}");
        block += &check(&format!("the offset of {what}"), &format!("offsetof(T, {field})"), offset);
        block += &check(&format!("the size of {what}"), &format!("sizeof value.{field}"), size);
        block += &format!("memset(&value.{field}, 0, sizeof value.{field});\n");
    }
    let left = format!("nonzero_bytes(&value, {c_size})");
    block + &check(&format!("the size of {name}'s other fields"), &left, 0) + "}\n"
}

#[test]
#[ignore = "needs gcc, libibverbs-dev and librdmacm-dev"]
fn the_declarations_match_the_header() {
    let root = PathBuf::from(env::var_os("MTHCA_RDMA_CORE").unwrap_or_else(|| "/".into()));
    let include = root.join("usr/include");
    let path = include.join("infiniband/verbs.h");
    let header = fs::read_to_string(&path).expect("cannot read verbs.h");

    let cm = include.join("rdma/rdma_cma.h");
    let mut program = format!("#include {path:?}\n#include {cm:?}\n{PRELUDE}\nint main(void) {{\n");
    for mut declared in TYPES.concat() {
        // rdma-core 44's structure ends where this field starts.
        if let [older @ .., ("active_speed_ex", offset, _)] = declared.fields
            && !header.contains("active_speed_ex")
        {
            (declared.fields, declared.size) = (older, *offset);
        }
        program += &check_type(&declared);
    }
    let extended = ("(long long)__VERBS_ABI_IS_EXTENDED", super::VERBS_ABI_IS_EXTENDED as i64);
    for (name, value) in CONSTANTS.concat().into_iter().chain([extended]) {
        // rdma-core 44 lacks this one constant.
        if name != "IBV_WR_FLUSH" || header.contains(name) {
            program += &check(name, name, value);
        }
    }
    program += "return failed;\n}\n";

    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("check.c"), program).unwrap();
    let mut gcc = Command::new("gcc");
    gcc.current_dir(&scratch).args(["check.c", "-o", "check", "-I"]).arg(include);
    assert!(gcc.status().expect("cannot run gcc").success(), "the C program does not compile");
    let output = Command::new(scratch.path().join("check")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}
