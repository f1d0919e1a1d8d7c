//! Sends malformed and extreme values to every RPC and every parser. Set `YARD_SEED` to draw different values.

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

use crate::{grpc_web, site::Site, support::*};

#[tokio::test]
async fn every_rpc_gives_hostile_values_a_clear_status() {
    let mut calls_by_success = BTreeMap::<_, usize>::new();
    for line in hostile::fuzz_all_rpcs(hostile::start_fuzz_server(None).await).await {
        *calls_by_success.entry(line.contains(": Ok None")).or_default() += 1;
    }

    // Many calls must succeed. Otherwise the requests are refused at their first field, and test little.
    assert!(calls_by_success[&true] > 300 && calls_by_success[&false] > 1000, "{calls_by_success:?}");
}

#[tokio::test]
async fn bodies_that_are_not_messages_or_nest_without_end_are_refused_by_every_rpc() {
    let (site, admin) = Site::started().await;
    let caller = HttpTestClient::anonymous(&site.server, "http://yard")
        .with_token_of(&admin)
        .with_header("content-type", "application/grpc-web");

    let bodies = [
        // 100,000 nested start tags of a protobuf group with the field number 1,000, which no message has.
        [0xc3, 0x3e].repeat(100_000),
        // Text that is not UTF-8.
        vec![0x0a, 2, 0xff, 0xfe, 0x07],
        // A length with no data after it.
        vec![0x0a, 0xff, 0xff, 0xff, 0xff, 0x07],
    ];

    for (rpc, body) in all_rpcs().into_iter().flat_map(|rpc| bodies.clone().map(|body| (rpc.clone(), body))) {
        let response = caller.request(Method::POST, &grpc_web::rpc_path(rpc.name()), grpc_web::frame(&body)).await;
        let message =
            response.headers.get("grpc-message").map_or(response.text.as_str(), |message| message.to_str().unwrap());
        assert!(message.contains("decode") || rpc.name() == "ReportProgress", "{}: {response:?}", rpc.name());
    }

    assert_eq!(admin.run_and_get_log(script_spec("echo alive")).await, "alive\n");
}

/// A valid sample text, and the parser that must accept it.
type Parser = (&'static str, fn(&str) -> Result<(), String>);

/// Drops a parser's value and turns its error into text, so that all parsers have one type.
fn error_as_text<T, E: ToString>(outcome: Result<T, E>) -> Result<(), String> {
    outcome.map(drop).map_err(|error| error.to_string())
}

const PARSERS: [Parser; 17] = [
    ("1.5", |text| error_as_text(quantity::parse_cpu_millis(text))),
    ("1.5Gi", |text| error_as_text(quantity::parse_bytes(text))),
    ("1h30m", |text| error_as_text(time::parse_duration(text))),
    ("3f2a9c10-77", |text| error_as_text(text.parse::<IdPrefix>())),
    ("12", |text| error_as_text(id::parse_cursor(text))),
    ("runs/a b", |text| error_as_text(RelativePath::parse(text))),
    ("/data/sets", |text| error_as_text(path::parse_mount_point(text))),
    ("3f2a9c10", |text| error_as_text(Dependency::parse(text))),
    ("example.com:5000/a/b:1", spec::check_image),
    ("example.com/key", spec::check_label_key),
    ("nfs://host/export", |text| {
        error_as_text(StorageLocation::from_storage(&Storage { url: text.into(), ..Storage::default() }))
    }),
    ("ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIIqI4910CfGV/VLbLTy6XXLKZwm/HZQSG/N0iAG0D29c", |text| {
        error_as_text(ssh::parse_public_key(text))
    }),
    ("By=a;Subject=\"b\";URI=spiffe://c", |text| {
        error_as_text(ExternalIdentity::from_mesh_header(MeshHeader::Istio, &[text]))
    }),
    ("a.b", |text| {
        error_as_text(ExternalIdentity::from_oidc_claims(
            "p",
            &json!({"a": {"b": text}}),
            ClaimNames { user: text, groups: text },
        ))
    }),
    ("YARD_REPORT {\"step\": 1, \"metrics\": {\"loss\": 0.5}}\n", |text| {
        report::scan_for_reports(&mut Vec::new(), text.as_bytes(), true).into_iter().try_for_each(error_as_text)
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
    for (valid, parse) in PARSERS {
        assert_eq!(parse(valid), Ok(()), "{valid}");

        // Replace a random part of the valid text with random text.
        for _ in 0..400 {
            let mut text = valid.to_owned();
            let start = rng.usize(..=valid.len());
            text.replace_range(start..rng.usize(start..=valid.len()), &hostile::random_text(&mut rng));

            let problem = parse(&text).err();
            assert!(problem.as_ref().is_none_or(|problem| (1..2000).contains(&problem.len())), "{text:?}: {problem:?}");
        }
    }
}

#[test]
fn damaged_archives_and_certificates_cause_no_panic() {
    let mut rng = Rng::with_seed(hostile::fuzz_seed());
    let loopback = "127.0.0.1".parse().unwrap();
    let archive = tar_gz_archive(&[("a/b.py", b"print(1)"), ("c", b"")]);
    let certificate = rcgen::generate_simple_self_signed(["a.example".into()]).unwrap().cert.der().to_vec();

    // Cuts the end off about half of the time, and always changes one byte.
    let mut damage = |intact: &[u8]| {
        let mut bytes = intact[..intact.len() - rng.usize(..2) * rng.usize(..intact.len())].to_vec();
        let position = rng.usize(..bytes.len());
        bytes[position] ^= rng.u8(1..);
        bytes
    };

    let refused = (0..500).filter(|_| {
        ConnectionPeer::new(loopback, loopback, Some(&damage(&certificate)));
        code::check_archive(damage(&archive).as_slice(), 1 << 20).is_err()
    });
    assert!(refused.count() > 400);
}
