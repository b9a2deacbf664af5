//! What a later minor can do to a header, without breaking the bindings' users.

mod awkward;

use super::merge::merge;
use super::split::take_shared;
use crate::api::{Api, Definition, Type};
use crate::bindings::{Bindings, Files};
use crate::headers::Version;
use crate::libraries::DRIVER;
use crate::module::Module;

const FIRST_RELEASE: Version = DRIVER.released;
const OLD: Version = Version::new(12, 0);
const LATER: Version = Version::new(FIRST_RELEASE.major, FIRST_RELEASE.minor + 1);

/// An API, written as the generated files are. A `use` in it is a plain name for a function.
fn api(source: &str) -> Api {
    let files = Files::from([("driver/functions.rs".to_owned(), source.to_owned())]);
    Bindings::parse(&files).unwrap().0.remove(&Module::DRIVER).unwrap()
}

#[test]
fn a_plain_name_that_moved_before_the_first_release_is_left_out() {
    let (old, new) = (api("use super::f_v2 as f;"), api("use super::f_v3 as f;"));
    assert!(merge(DRIVER, &[(OLD, &old), (FIRST_RELEASE, &new)]).unwrap().renames.is_empty());
}

#[test]
fn released_names_keep_their_meaning() {
    let types = "struct A { a: c_int } struct B { b: c_int }";
    let old = api(&format!("{types} use super::f_v2 as f; type T = A;"));
    let new = api(&format!("{types} use super::f_v3 as f; type T = B; type U = *mut T;"));
    let merged = merge(DRIVER, &[(FIRST_RELEASE, &old), (LATER, &new)]).unwrap();
    assert_eq!(merged.renames["f"], "f_v2");
    assert_eq!(merged.types["T"], Definition::Alias(Type::named("A")));
    assert_eq!(merged.types["U"], api("type U = *mut B;").types["U"]);
}

#[test]
fn a_released_enum_keeps_its_constants_and_its_integer_type() {
    let old = api("struct E(c_uint); impl E { const GONE: E = E(1); }");
    let new = api("struct E(c_int); impl E { const NEW: E = E(-1); }");
    let merged = merge(DRIVER, &[(FIRST_RELEASE, &old), (LATER, &new)]).unwrap();
    let both = api("struct E(c_uint); impl E { const NEW: E = E(-1); const GONE: E = E(1); }");
    assert_eq!(merged.types, both.types);
}

#[test]
fn a_symbol_whose_signature_changes_is_refused() {
    let with = |ty| api(&format!("extern \"C\" {{ fn f(x: {ty}); }}"));
    let error = merge(DRIVER, &[(OLD, &with("c_int")), (LATER, &with("usize"))]).unwrap_err();
    assert!(error.to_string().contains("changed the signature of f"), "{error}");
}

#[test]
fn a_shared_struct_stays_shared_when_a_later_minor_extends_it() {
    let small = api("struct S { a: c_int } layout!(S, size 4, align 4 { a: 0, });");
    let large = api("struct S { a: c_int, b: c_int } layout!(S, size 8, align 4 { a: 0, b: 4, });");
    let shared =
        |released: &Api| take_shared(&mut small.clone(), &mut large.clone(), released.clone());
    assert_eq!(shared(&small).types, large.types);
    assert!(shared(&large).types.is_empty());
}
