//! Hostile values for every RPC and every parser. `YARD_SEED` draws others.

use std::collections::BTreeMap;

use fastrand::Rng;
use http::Method;
use marshalyard::{
    auth::ConnectionPeer,
    domain::{
        artifacts::{code, report},
        base::{id, id::IdPrefix, path, path::RelativePath, quantity, time, yaml},
        spec,
        spec::dependency::Dependency,
        tenancy::{
            external_identity::{ClaimNames, ExternalIdentity, MeshHeader},
            ssh,
            storage::StorageLocation,
        },
    },
    proto::Storage,
    server::ServerSettings,
};
use serde_json::json;

use crate::{site::Site, support::*};

#[tokio::test]
async fn every_rpc_gives_hostile_values_a_clear_status() {
    let mut codes = BTreeMap::<_, usize>::new();
    for line in hostile::fuzz_all_rpcs(hostile::start_fuzz_server(None).await).await {
        *codes.entry(line.contains(": Ok None")).or_default() += 1;
    }
    // Or the requests would be refused at their first field, and test little.
    assert!(codes[&true] > 300 && codes[&false] > 1000, "{codes:?}");
}

#[tokio::test]
async fn bytes_that_are_no_message_or_nest_without_end_are_refused_by_every_rpc() {
    let (site, admin) = Site::started().await;
    let caller = HttpTestClient::anonymous(&site.server, "http://yard")
        .with_token_of(&admin)
        .with_header("content-type", "application/grpc-web");
    // The start of a group in field 1,000, which no message has; text that is no UTF-8; a length with nothing behind
    // it.
    let bodies =
        [[0xc3, 0x3e].repeat(100_000), vec![0x0a, 2, 0xff, 0xfe, 0x07], vec![0x0a, 0xff, 0xff, 0xff, 0xff, 0x07]];
    for (rpc, body) in all_rpcs().into_iter().flat_map(|rpc| bodies.clone().map(|body| (rpc.clone(), body))) {
        let page = caller.request(Method::POST, &crate::web::path_of(rpc.name()), crate::web::frame(&body)).await;
        let said = page.headers.get("grpc-message").map_or(page.text.as_str(), |said| said.to_str().unwrap());
        assert!(said.contains("decode") || rpc.name() == "ReportProgress", "{}: {page:?}", rpc.name());
    }
    assert_eq!(admin.run_and_get_log(script_spec("echo alive")).await, "alive\n");
}

/// Each with text that it accepts.
type Parser = (&'static str, fn(&str) -> Result<(), String>);

fn said<T, E: ToString>(outcome: Result<T, E>) -> Result<(), String> {
    outcome.map(drop).map_err(|error| error.to_string())
}

const PARSERS: [Parser; 17] = [
    ("1.5", |text| said(quantity::parse_cpu_millis(text))),
    ("1.5Gi", |text| said(quantity::parse_bytes(text))),
    ("1h30m", |text| said(time::parse_duration(text))),
    ("3f2a9c10-77", |text| said(text.parse::<IdPrefix>())),
    ("12", |text| said(id::parse_cursor(text))),
    ("runs/a b", |text| said(RelativePath::parse(text))),
    ("/data/sets", |text| said(path::parse_mount_point(text))),
    ("3f2a9c10", |text| said(Dependency::parse(text))),
    ("example.com:5000/a/b:1", spec::check_image),
    ("example.com/key", spec::check_label_key),
    ("nfs://host/export", |text| {
        said(StorageLocation::from_storage(&Storage { url: text.into(), ..Storage::default() }))
    }),
    ("ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIIqI4910CfGV/VLbLTy6XXLKZwm/HZQSG/N0iAG0D29c", |text| {
        said(ssh::parse_public_key(text))
    }),
    ("By=a;Subject=\"b\";URI=spiffe://c", |text| said(ExternalIdentity::from_mesh_header(MeshHeader::Istio, &[text]))),
    ("a.b", |text| {
        said(ExternalIdentity::from_oidc_claims(
            "p",
            &json!({"a": {"b": text}}),
            ClaimNames { user: text, groups: text },
        ))
    }),
    ("YARD_REPORT {\"step\": 1, \"metrics\": {\"loss\": 0.5}}\n", |text| {
        report::scan_for_reports(&mut Vec::new(), text.as_bytes(), true).into_iter().try_for_each(said)
    }),
    ("limits: {spec_size: 1Mi}\nidentity:\n  oidc:\n    - {name: a}\n", |text| {
        yaml::read_settings::<ServerSettings>(text.as_bytes())
            .map(drop)
            .map_err(|error| error.format_with_file_name("c.yaml"))
    }),
    ("sha256:0000000000000000000000000000000000000000000000000000000000000000", code::check_code_id),
];

#[test]
fn every_parser_accepts_or_says_briefly_why_not() {
    let mut rng = Rng::with_seed(hostile::fuzz_seed());
    for (sound, parse) in PARSERS {
        assert_eq!(parse(sound), Ok(()), "{sound}");
        for _ in 0..400 {
            let (mut text, start) = (sound.to_owned(), rng.usize(..=sound.len()));
            text.replace_range(start..rng.usize(start..=sound.len()), &hostile::random_text(&mut rng));
            let problem = parse(&text).err();
            assert!(problem.as_ref().is_none_or(|problem| (1..2000).contains(&problem.len())), "{text:?}: {problem:?}");
        }
    }
}

#[test]
fn damaged_archives_and_certificates_cause_no_panic() {
    let (mut rng, here) = (Rng::with_seed(hostile::fuzz_seed()), "127.0.0.1".parse().unwrap());
    let packed = tar_gz_archive(&[("a/b.py", b"print(1)"), ("c", b"")]);
    let certificate = rcgen::generate_simple_self_signed(["a.example".into()]).unwrap().cert.der().to_vec();
    let mut damaged = |sound: &[u8]| {
        let mut bytes = sound[..sound.len() - rng.usize(..2) * rng.usize(..sound.len())].to_vec();
        let at = rng.usize(..bytes.len());
        bytes[at] ^= rng.u8(1..);
        bytes
    };
    let refused = (0..500).filter(|_| {
        ConnectionPeer::new(here, here, Some(&damaged(&certificate)));
        code::check_archive(damaged(&packed).as_slice(), 1 << 20).is_err()
    });
    assert!(refused.count() > 400);
}
