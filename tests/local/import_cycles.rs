//! Checks that the modules in one folder of `src` do not import each other in a cycle.
//!
//! The check reads each file's top-level `use` items. An import of something that the folder's own `mod.rs` defines or
//! re-exports is not an import of a sibling, so it does not count.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use syn::{Item, UseTree};

/// The names from the crate's root down to a module or an item.
type ModulePath = Vec<String>;

/// For each module, the sibling modules that it imports, either directly or through one of its submodules.
#[derive(Default)]
struct SiblingImports(BTreeMap<ModulePath, BTreeSet<ModulePath>>);

impl SiblingImports {
    /// Records the imports of the file at `path` under `src`, whose text is `code`.
    fn add_file(&mut self, path: &Path, code: &str) {
        let names = path.with_extension("");
        let names = names.iter().map(|name| name.to_str().unwrap().to_owned());
        let module = Vec::from_iter(names.filter(|name| name != "mod"));

        for item in syn::parse_file(code).unwrap().items {
            let Item::Use(import) = item else { continue };
            for target in imported_paths(&import.tree, &module) {
                let shared = module.iter().zip(&target).take_while(|(ours, theirs)| ours == theirs).count();
                if shared < module.len() && shared < target.len() {
                    self.0.entry(module[..=shared].to_vec()).or_default().insert(target[..=shared].to_vec());
                }
            }
        }
    }

    /// Returns the modules from which a chain of imports leads back to the same module.
    fn modules_in_cycles(&self) -> Vec<String> {
        let is_in_cycle = |start: &&ModulePath| {
            let mut reached = BTreeSet::new();
            let mut pending = vec![*start];
            while let Some(module) = pending.pop() {
                pending.extend(self.0.get(module).into_iter().flatten().filter(|imported| reached.insert(*imported)));
            }
            reached.contains(start)
        };
        self.0.keys().filter(is_in_cycle).map(|module| module.join("::")).collect()
    }
}

/// Returns the absolute path of everything that `tree` imports, if its paths start at the module `base`.
/// A path into another crate looks like a path into `base`, and so is never taken for a sibling.
fn imported_paths(tree: &UseTree, base: &[String]) -> Vec<ModulePath> {
    let child = |name: &syn::Ident| [base, &[name.to_string()]].concat();
    match tree {
        UseTree::Path(path) if path.ident == "crate" => imported_paths(&path.tree, &[]),
        UseTree::Path(path) if path.ident == "super" => imported_paths(&path.tree, &base[..base.len() - 1]),
        UseTree::Path(path) => imported_paths(&path.tree, &child(&path.ident)),
        UseTree::Name(name) => vec![child(&name.ident)],
        UseTree::Rename(rename) => vec![child(&rename.ident)],
        UseTree::Glob(_) => vec![base.to_vec()],
        UseTree::Group(group) => group.items.iter().flat_map(|tree| imported_paths(tree, base)).collect(),
    }
}

#[test]
fn no_folder_has_an_import_cycle() {
    let mut imports = SiblingImports::default();
    for entry in ignore::Walk::new("src") {
        let file = entry.unwrap().into_path();
        let name = file.to_str().unwrap();
        // Unit tests and their fixtures may use any module.
        let is_test_code = name.ends_with("tests.rs") || name.contains("/tests/") || name.ends_with("fixtures.rs");
        if name.ends_with(".rs") && !is_test_code {
            imports.add_file(file.strip_prefix("src").unwrap(), &std::fs::read_to_string(&file).unwrap());
        }
    }

    assert!(!imports.0.is_empty());
    assert_eq!(imports.modules_in_cycles(), [""; 0]);
}

#[test]
fn the_check_finds_a_cycle_through_a_subfolder() {
    let mut imports = SiblingImports::default();
    imports.add_file(Path::new("store/a.rs"), "use super::{Store, b::inner::B};");
    imports.add_file(Path::new("store/b/inner.rs"), "use crate::store::c::{self, C};");
    imports.add_file(Path::new("store/d.rs"), "use super::a::*;");
    assert_eq!(imports.modules_in_cycles(), [""; 0]);

    imports.add_file(Path::new("store/c/mod.rs"), "use super::a::A as First;");
    assert_eq!(imports.modules_in_cycles(), ["store::a", "store::b", "store::c"]);
}
