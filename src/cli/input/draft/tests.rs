//! Tests how spec files are read, how flags override them, and how errors name their source.

use super::*;

const VALID_SPEC_FILE: &str = "\
name: résumé
script: |
  echo one
  echo two
env: {EPOCHS: 3}
resources:
  cpu: 4
  gpus: 0
max_run_time: 90m
";

fn read_and_validate(text: impl AsRef<[u8]>) -> std::result::Result<TaskSpec, String> {
    let draft = <MessageDraft>::from_reader("job.yaml", text.as_ref()).map_err(|error| error.to_string())?;
    draft.validate(TaskKind::Job).map(|()| draft.message).map_err(|error| error.to_string())
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let expected = read_and_validate(VALID_SPEC_FILE).unwrap();
    let resources = expected.resources.clone().unwrap();
    assert_eq!((resources.cpu(), resources.gpus, expected.script()), ("4", Some(0), "echo one\necho two\n"));

    let utf16: Vec<u8> = format!("\u{feff}{VALID_SPEC_FILE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let json = "{\n\t\"name\": \"résumé\", \"script\": \"echo one\\necho two\\n\", \"env\": {\"EPOCHS\": 3},\n\
                \t\"resources\": {\"cpu\": 4, \"gpus\": \"0.0\"}, \"maxRunTime\": \"90m\", \"image\": null\n}";
    let anchors = VALID_SPEC_FILE
        .replace("resources:\n  cpu: 4\n", "x-small: &small {cpu: 4, gpus: 8}\nresources:\n  <<: *small\n");
    for (variant, bytes) in [
        ("CRLF", VALID_SPEC_FILE.replace('\n', "\r\n").into_bytes()),
        ("BOM", format!("\u{feff}{VALID_SPEC_FILE}").into_bytes()),
        ("UTF-16", utf16),
        (
            "comments",
            format!("# A job\n---\n{}\n\nlabels:\n...\n", VALID_SPEC_FILE.replace("90m", "90m  # long")).into_bytes(),
        ),
        ("JSON", json.into()),
        ("anchors", anchors.into_bytes()),
    ] {
        assert_eq!(read_and_validate(bytes).as_ref(), Ok(&expected), "{variant}");
    }
}

#[test]
fn scalars_keep_their_text() {
    let texts = ["NO", "on", "3.10", "007", "1e-5", "0x1F", "1_000", "true", "null", "~", "2026-01-01", ".inf", ""];
    let env: String = texts.iter().enumerate().map(|(index, text)| format!("  V{index:02}: {text}\n")).collect();
    let spec = read_and_validate(format!("command: [sleep, 010, no]\nenv:\n{env}")).unwrap();
    assert_eq!(spec.env.values().collect::<Vec<_>>(), texts);
    assert_eq!(spec.command, ["sleep", "010", "no"]);
    assert_eq!(read_and_validate("command: [echo, '“hi”']").unwrap().command, ["echo", "“hi”"]);
}

#[test]
fn a_bad_file_gets_its_line_its_field_and_a_hint() {
    for (text, expected) in [
        ("command: [a]\nresouces: {}", "job.yaml:2: resouces: unknown key; did you mean `resources`?"),
        ("command: [a]\nresources:\n  gpu: 1", "job.yaml:3: resources.gpu: unknown key; did you mean `gpus`?"),
        ("command: [a]\ngpus: 1", "job.yaml:2: gpus: unknown key; it belongs under `resources`"),
        (
            "command: [a]\nresources:\n  memory: 16GB",
            "job.yaml:3: resources.memory: \"16GB\" is not a quantity; write 16G or 16Gi",
        ),
        ("command: [a]\nresources:\n  gpus: 0.5", "job.yaml:3: resources.gpus: \"0.5\" is not a whole number"),
        (
            "name: a\ncommand: python train.py",
            "job.yaml:2: command: is a single value; write a list such as [python, train.py]",
        ),
        ("command: [a]\nenv:\n  A: “0.1”", "job.yaml:3: env.A: “0.1” is in curly quotes; write straight quotes"),
        ("command: [‘echo’, ‘hi’]", "job.yaml:1: command[0]: ‘echo’ is in curly quotes"),
        ("command: [a]\nenv:\n\u{a0}\u{a0}A: b", "is indented with no-break spaces"),
        ("command: [a]\nenv:\n\tA: b", "indent with spaces"),
        ("c\0o\0m\0", "save the file as UTF-8"),
        ("command: [a]\nenv: [A=b]", "job.yaml:2: env: is a list; write `key: value` pairs"),
        ("command: [a]\nenv:\n  B: {k: 1}", "job.yaml:3: env.B: is a list or a map; write one value, in quotes"),
        (
            "command: [a]\ntolerations:\n- key: a\n- key: b\n  effect: x",
            "job.yaml:5: tolerations[1].effect: \"x\" is not one of",
        ),
        ("command: [a]\nmax_retries: 1\nmaxRetries: 2", "job.yaml:3: max_retries: is given twice"),
        ("command: [a]\nname: a\nname: b", "job.yaml:3: duplicate"),
        ("command: [a]\nenv:\n\tA: b", "job.yaml:3: "),
        ("command: [a]\n---\ncommand: [b]", "job.yaml:3: "),
        ("script: echo a: b", "job.yaml:1: mapping values are not allowed in this context; put text"),
        (
            "command: [a]\npytorch: 2",
            "job.yaml:2: pytorch: is a single value; write `key: value` pairs, with a space after the colon. The keys here are nodes",
        ),
        ("echo hi", "job.yaml:1: the file is a single value"),
        ("# nothing\n", "job.yaml: there is nothing to run"),
    ] {
        let error = read_and_validate(text).unwrap_err();
        assert!(error.contains(expected), "{text:?} gave: {error}");
    }
    assert_eq!(
        read_and_validate(b"script: caf\xe9").unwrap_err(),
        "job.yaml: the file is not UTF-8 text; save it as UTF-8"
    );
}

#[test]
fn a_file_past_a_limit_is_refused() {
    let levels = (1..30).map(|level| format!("x-{level}: &a{level} [{}]\n", format!("*a{}, ", level - 1).repeat(9)));
    let alias_bomb = format!("x-0: &a0 ha\n{}command: [a]\n", levels.collect::<String>());
    let deep = format!("x-deep: {}{}", "[".repeat(10_000), "]".repeat(10_000));
    for text in [alias_bomb, deep, "#".repeat(yaml::MAX_FILE_BYTES + 1)] {
        let error = read_and_validate(text).unwrap_err();
        assert!(["limit", "too large", "too complex"].iter().any(|words| error.contains(words)), "{error}");
    }
}

#[test]
fn a_flag_overrides_one_value_and_an_error_in_it_names_no_line_of_the_file() {
    let mut draft = <MessageDraft>::from_reader("job.yaml", VALID_SPEC_FILE.as_bytes()).unwrap();
    for (path, text) in
        [("env.A", "x,y=z"), ("labels.a.b/c", "3.10"), ("tolerations", "[{key: gpu}]"), ("resources.cpu", "x")]
    {
        draft.set_field(path, text).unwrap();
    }
    assert_eq!((draft.message.env["A"].as_str(), draft.message.env["EPOCHS"].as_str()), ("x,y=z", "3"));
    assert_eq!((draft.message.labels["a.b/c"].as_str(), draft.message.tolerations[0].key()), ("3.10", "gpu"));
    assert!(draft.validate(TaskKind::Job).unwrap_err().to_string().starts_with("resources.cpu: \"x\""));
    draft.set_field("command", "[ls]").unwrap();
    assert_eq!((draft.message.command.len(), &draft.message.script), (1, &None));
    assert_eq!(draft.set_field("imag", "a").unwrap_err().to_string(), "imag: unknown key; did you mean `image`?");
}

#[test]
fn a_spec_file_with_hostile_text_anywhere_is_read_or_refused_by_its_name() {
    let pieces =
        ["\0", "\t", "\n", ": ", "- ", "[", "{", "&a ", "*a", "!!", "? ", "<<: ", "---\n", "'", "-1", "1e999", "模"];
    let mut rng = fastrand::Rng::with_seed(7);
    let valid_text = Vec::from_iter(VALID_SPEC_FILE.chars());
    for _ in 0..500 {
        let (before, after) = valid_text.split_at(rng.usize(..=valid_text.len()));
        let piece = pieces[rng.usize(..pieces.len())].repeat([1, 1, 2, 5000][rng.usize(..4)]);
        let text = String::from_iter(before) + &piece + &String::from_iter(after);
        let problem = read_and_validate(&text).err();
        assert!(
            problem.as_ref().is_none_or(|message| message.starts_with("job.yaml") && message.len() < 3000),
            "{text:?}: {problem:?}"
        );
    }
}
