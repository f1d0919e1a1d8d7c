//! Compiles `proto/` with protox, so that building needs no protoc.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut files =
        fs::read_dir("proto/marshalyard/v1")?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "proto"));
    files.sort();

    // Source info carries the comments, which reflection serves as the manual.
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_imports(true).include_source_info(true).open_files(files)?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;
    let descriptors = compiler.file_descriptor_set();
    let mut bare = descriptors.clone();
    bare.file.iter_mut().for_each(|file| file.source_code_info = None);
    fs::write(out.join("bare.bin"), bare.encode_to_vec())?;

    let mut config = tonic_prost_build::Config::new();
    // Ordered maps make equal specs encode to equal bytes, which request ids rely on.
    config.enable_type_names().btree_map(["."]);
    // Boxing these large fields keeps `Task` small. The server holds thousands of tasks, and moves each many times.
    for field in ["spec", "submitted_spec", "explanation"] {
        config.boxed(format!(".marshalyard.v1.Task.{field}"));
    }
    tonic_prost_build::configure().compile_fds_with_config(descriptors, config)?;
    Ok(())
}
