//! The manual stays in step with the repository.

use std::fs;
use std::path::Path;

use cuda_tests::manual::PAGES;
use cuda_tests::{Case, Outcome, cases};

pub fn cases() -> Vec<Case> {
    cases![
        every_page_is_compiled_and_listed,
        every_link_leads_to_a_file,
        the_readme_shows_the_quickstart
    ]
}

fn root() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

fn every_page_is_compiled_and_listed() -> Outcome {
    let readme = fs::read_to_string(root().join("README.md"))?;
    for entry in fs::read_dir(root().join("docs"))? {
        let page = format!("docs/{}", entry?.file_name().display());
        if page.ends_with(".md") {
            assert!(PAGES.contains(&&*page), "add {page} to tests/harness/manual.rs");
            assert!(readme.contains(&format!("({page})")), "add {page} to the README");
            assert!(
                !fs::read_to_string(root().join(&page))?.contains(",ignore"),
                "{page} skips a snippet"
            );
        }
    }
    Ok(())
}

fn every_link_leads_to_a_file() -> Outcome {
    for page in PAGES.iter().map(|page| root().join(page)) {
        for link in fs::read_to_string(&page)?.split("](").skip(1) {
            let file = link.split([')', '#']).next().unwrap_or_default();
            let found =
                file.is_empty() || file.contains("://") || page.with_file_name(file).exists();
            assert!(found, "{} links to {file}", page.display());
        }
    }
    Ok(())
}

fn the_readme_shows_the_quickstart() -> Outcome {
    let quickstart = fs::read_to_string(root().join("cuda-rt/examples/quickstart.rs"))?;
    assert!(fs::read_to_string(root().join("README.md"))?.contains(&quickstart));
    Ok(())
}
