mod beside_captures;
mod default_streams;
mod in_foreign_captures;

pub fn cases() -> Vec<cuda_tests::Case> {
    [beside_captures::cases(), default_streams::cases(), in_foreign_captures::cases()].concat()
}
