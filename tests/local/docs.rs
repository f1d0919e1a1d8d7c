//! Checks the docs: the tutorial's commands work, and every link between pages leads to a file and a heading.

use std::{fs, path::Path};

use regex_lite::Regex;

use crate::{contract::walkthrough::follow_doc_page, site::Site};

#[tokio::test]
async fn the_tutorial_runs_a_folder_sweeps_it_and_fetches_the_best_result() {
    let mut site = Site::new().await;
    let admin = site.server.start().await;
    follow_doc_page("docs/tutorial.md", &site.server, admin.token()).await;

    let fetched = site.server.folder.path().join("fit/results/model.txt");
    assert_eq!(fs::read_to_string(fetched).unwrap(), "weight = 2.965\n");
}

/// The anchors that GitHub gives to the headings of `page`.
fn heading_anchors(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    let headings = text.lines().filter(|line| line.starts_with('#'));
    let to_anchor = |heading: &str| {
        let title = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        title.replace(|character: char| !character.is_alphanumeric() && !"-_".contains(character), "")
    };
    headings.map(to_anchor).collect()
}

#[test]
fn every_link_between_pages_leads_to_a_file_and_a_heading() {
    let link = Regex::new(r"\]\(([^):#\s]*)(?:#([^)]+))?\)").unwrap();
    let mut pages = Vec::from_iter(ignore::Walk::new("docs").map(|entry| entry.unwrap().into_path()));
    pages.extend(["README.md", "CHANGELOG.md", "CONTRIBUTING.md"].map(Into::into));

    let mut broken_links = Vec::new();
    for page in pages.iter().filter(|path| path.extension().is_some_and(|extension| extension == "md")) {
        for found in link.captures_iter(&fs::read_to_string(page).unwrap()) {
            let target = if found[1].is_empty() { page.clone() } else { page.with_file_name(&found[1]) };
            let has_anchor = |anchor: &str| heading_anchors(&target).iter().any(|heading| heading == anchor);
            if !target.exists() || found.get(2).is_some_and(|anchor| !has_anchor(anchor.as_str())) {
                broken_links.push(format!("{}: {}", page.display(), &found[0]));
            }
        }
    }
    assert_eq!(broken_links, [""; 0]);
}
