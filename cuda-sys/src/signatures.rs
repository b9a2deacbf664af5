//! How the signatures of `extern "C"` kernels are learnt, and kept with an image. Shared with
//! cuda-rt, and no part of the public API.
//!
//! The symbol of such a kernel tells nothing of its parameters. So its source is compiled again with
//! a *probe*: a template that is instantiated with the kernel's type, and whose mangled name
//! therefore spells the type out.
//!
//! Those names are kept in a *trailer* after the image. The trailer is made of PTX comments, and a
//! binary image gives its own length, so the driver can load the whole either way:
//!
//! ```text
//! // <kernel> <probe's symbol, or why there is none>
//! // cuda-rt signatures 1 <bytes from the image's end to this line>
//! ```

/// The probe. Its arguments are any number, the kernel's type, and a list with the size of what each
/// parameter points to, or 0. The names are unlikely to be a program's macros.
pub const PROBE: &str = "

template <class, class = void> struct cuda_rt_pointee { static const int cuda_rt_size = 0; };
template <class cuda_rt_T> struct cuda_rt_pointee<cuda_rt_T *, decltype(void(sizeof(cuda_rt_T)))> {
    static const int cuda_rt_size = sizeof(cuda_rt_T);
};
template <int...> struct cuda_rt_sizes;
template <class> struct cuda_rt_pointees;
template <class... cuda_rt_P> struct cuda_rt_pointees<void(cuda_rt_P...)> {
    typedef cuda_rt_sizes<cuda_rt_pointee<cuda_rt_P>::cuda_rt_size...> cuda_rt_type;
};
template <int, class cuda_rt_F, class = typename cuda_rt_pointees<cuda_rt_F>::cuda_rt_type>
__global__ void cuda_rt_probe() {}
";

/// The trailer's last line, up to the length. The number is the format's version.
const LAST_LINE: &str = "// cuda-rt signatures 1 ";

/// The symbol of a kernel's probe, or why there is none.
pub type Answer = Result<String, String>;

/// Adds a trailer to `image`, with an answer for each kernel. With no answers it adds nothing.
pub fn append(image: &mut Vec<u8>, answers: impl IntoIterator<Item = (String, Answer)>) {
    let mut lines = String::new();
    for (kernel, answer) in answers {
        let text = answer.unwrap_or_else(|why| format!("! {why}"));
        // Older drivers refuse bytes outside ASCII in PTX, even in comments.
        let text = text.replace(|letter: char| !matches!(letter, ' '..='~'), "?");
        lines += &format!("\n// {kernel} {text}");
    }
    if !lines.is_empty() {
        image.extend(format!("{lines}\n{LAST_LINE}{}\n", lines.len() + 1).bytes());
    }
}

/// The image itself and its trailer, if `bytes` end in a whole trailer.
pub fn split(bytes: &[u8]) -> Option<(&[u8], &str)> {
    let bytes = bytes.strip_suffix(b"\n")?;
    let last_break = bytes.iter().rposition(|&byte| byte == b'\n')?;
    let (before, last_line) = bytes.split_at(last_break + 1);
    let len = str::from_utf8(last_line).ok()?.strip_prefix(LAST_LINE)?.parse().ok()?;
    let (image, trailer) = before.split_at(before.len().checked_sub(len)?);
    let trailer = str::from_utf8(trailer).ok()?;
    let is_whole = trailer.starts_with("\n// ");
    is_whole.then_some((image, trailer))
}

/// What a trailer says of `kernel`.
pub fn find(trailer: &str, kernel: &str) -> Option<Answer> {
    let start = format!("// {kernel} ");
    let text = trailer.lines().find_map(|line| line.strip_prefix(&start))?;
    match text.strip_prefix("! ") {
        Some(why) => Some(Err(why.to_owned())),
        None => Some(Ok(text.to_owned())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_trailer() -> Vec<u8> {
        let mut bytes = b"image\n".to_vec();
        let known = ("add_one".to_owned(), Ok("_Z1p".to_owned()));
        let unknown = ("add".to_owned(), Err("two\nlines".to_owned()));
        append(&mut bytes, [known, unknown]);
        bytes
    }

    #[test]
    fn a_trailer_gives_back_the_image_and_each_answer() {
        let bytes = with_trailer();
        let (image, trailer) = split(&bytes).unwrap();
        assert_eq!(image, b"image\n");
        assert_eq!(find(trailer, "add_one"), Some(Ok("_Z1p".into())));
        assert_eq!(find(trailer, "add"), Some(Err("two?lines".into())));
        assert_eq!(find(trailer, "ad"), None);
    }

    #[test]
    fn part_of_a_trailer_is_no_trailer() {
        let bytes = with_trailer();
        for len in 0..bytes.len() {
            assert_eq!(split(&bytes[..len]), None, "the first {len} bytes");
        }
        for start in b"image\n".len() + 1..bytes.len() {
            assert_eq!(split(&bytes[start..]), None, "from byte {start}");
        }
    }
}
