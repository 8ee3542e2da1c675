//! Tests run signatures, which both stormgauge and OpenSSH must be able to verify.

use crate::harness::{REPOSITORY, Sandbox};

const VERIFY: &str = "verify run --signers allowed";

/// Returns a sandbox with a run in `run`, a key in `key`, and a signers file `allowed` for it.
fn with_key(options: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.expect(0, "run --simulate vllm --burst 5 --out run");
    sandbox.shell(&format!("ssh-keygen -q {options} -f key; echo ci $(cat key.pub) >allowed"));
    sandbox
}

fn signed() -> Sandbox {
    let sandbox = with_key("-t ed25519 -N ''");
    sandbox.expect(0, "sign run --key key");
    sandbox
}

#[track_caller]
fn assert_standard_tools_accept(sandbox: &Sandbox, run: &str, signers: &str, signer: &str) {
    let checked = sandbox.shell(&format!(
        "ssh-keygen -Y verify -f '{signers}' -I {signer} -n stormgauge -s '{run}/SHA256SUMS.sig' <'{run}/SHA256SUMS'
        cd '{run}'; sha256sum --strict -c SHA256SUMS"
    ));
    let others = std::fs::read_dir(sandbox.path(run)).unwrap().count() - 2;
    assert_eq!(checked.matches(": OK").count(), others, "{checked}");
}

#[test]
fn openssh_and_sha256sum_accept_what_each_kind_of_key_signs() {
    for kind in ["ed25519", "ecdsa", "rsa -b 2048"] {
        let sandbox = with_key(&format!("-t {kind} -N ''"));
        sandbox.expect(0, "sign run --key key");
        assert_standard_tools_accept(&sandbox, "run", "allowed", "ci");
        sandbox.expect(0, VERIFY).prints(&["signed by ci (SHA256:"]);
        sandbox.shell("rm run/*.sig; ssh-keygen -q -Y sign -f key -n stormgauge run/SHA256SUMS");
        sandbox.expect(0, VERIFY);
    }
}

#[test]
fn a_key_and_its_passphrase_come_from_the_environment_and_reach_no_output() {
    let sandbox = with_key("-t ed25519 -a 1 -N open-sesame");
    let key = sandbox.read("key");
    let sandbox = sandbox
        .env("KEY", &key.replace('\n', "\r\n"))
        .env("GOOD", "open-sesame")
        .env("BAD", "shut-sesame");
    let attempts = [
        (2, "--key key", "--passphrase-env"),
        (2, "--key-env KEY --passphrase-env BAD", "does not open this key"),
        (2, "--key \"$KEY\"", "--key-env"),
        (2, "--key-env \"$KEY\"", "--key-env"),
        (2, "\"$KEY\"", "--key-env"),
        (2, "--key \"$(tail -n +2 key | head -n -1 | tr '\\n' ' ')\"", "no such file"),
        (2, "--key key.pub", "the public half"),
        (0, "--key-env KEY --passphrase-env GOOD", ""),
    ];
    for (code, flags, words) in attempts {
        let ran = sandbox.expect(code, &format!("sign run {flags}"));
        let all = format!(
            "{}{}{}",
            ran.complains(&[words]).stderr,
            ran.stdout,
            sandbox.everything_in("run")
        );
        assert!(!all.contains("sesame") && !all.contains(key.lines().nth(4).unwrap()), "{flags}");
    }
    sandbox.expect(0, VERIFY);
}

#[test]
fn any_tampering_exits_1_and_says_which() {
    let sign_again = "rm run/*.sig; ssh-keygen -q -Y sign";
    let outside = "sha256sum key.pub | sed 's,  ,  ../,' >>run/SHA256SUMS";
    let cases = [
        ("printf X | dd of=run/calls.jsonl bs=1 seek=9 conv=notrunc", "calls.jsonl has changed"),
        ("rm run/events.jsonl", "events.jsonl is missing"),
        ("mkdir run/more; touch run/more/.note", "more/.note was added"),
        ("mv run/run.json .; ln -s ../run.json run", "run.json is a link"),
        ("sed -i /calls/d run/SHA256SUMS; rm run/calls.jsonl", "does not fit SHA256SUMS"),
        ("rm run/SHA256SUMS.sig", "it is not signed"),
        ("echo junk >run/SHA256SUMS.sig", "SHA256SUMS.sig is damaged"),
        (&format!("{sign_again} -f key -n git run/SHA256SUMS"), "another namespace"),
        (
            &format!(
                "ssh-keygen -q -t ed25519 -N '' -f other; {sign_again} -f other -n stormgauge run/SHA256SUMS"
            ),
            "the untrusted key",
        ),
        (
            &format!("{outside}; {sign_again} -f key -n stormgauge run/SHA256SUMS"),
            "../key.pub, which leaves the folder",
        ),
    ];
    for (tampering, words) in cases {
        let sandbox = signed();
        sandbox.shell(tampering);
        sandbox.expect(1, VERIFY).prints(&["run does not verify", words]);
    }
}

#[test]
fn verify_demands_signers_and_reads_no_record() {
    let sandbox = signed();
    sandbox.expect(2, "verify run").complains(&["--signers"]);
    sandbox.write("bad", "# trusted\nci not-a-key\n");
    sandbox.expect(2, "verify run --signers bad").complains(&["bad:2:"]);

    // The summary no longer matches the records, as happens after a fix to the analysis.
    sandbox.write("run/summary.json", "{}");
    sandbox.expect(1, "sign run --key key").complains(&["summary.json has changed"]);
    sandbox.expect(0, "sign run --key key --accept-changes");
    for reader in ["report run --format html", "compare run run", "retest run"] {
        sandbox.expect(0, reader);
    }
    sandbox.expect(0, VERIFY);
}

#[test]
fn a_line_of_the_signers_that_cannot_be_read_is_skipped_and_trusts_nobody() {
    let sandbox = signed();
    let key = sandbox.read("key.pub");
    let others = format!(
        "ann ssh-ed25519-cert-v01@openssh.com AAAA\nbob verify-required {key}eve valid-after=soon {key}"
    );
    sandbox.write("team", [format!("{others}ci {key}").as_bytes(), b"# Jos\xe9\n"].concat());
    let ran = sandbox.expect(0, "verify run --signers team");
    ran.prints(&["signed by ci"]).complains(&[
        "signer_skipped",
        "team:1 is",
        "team:2 is",
        "team:3 is",
    ]);
    sandbox.shell("ssh-keygen -q -t ed25519 -N '' -f other");
    sandbox.write("team", format!("{others}ci {}", sandbox.read("other.pub")));
    sandbox.expect(1, "verify run --signers team").prints(&["the untrusted key"]);
}

#[test]
fn every_reader_says_that_a_run_no_longer_fits_its_signed_hashes() {
    let sandbox = signed();
    let gate = "gate run --limit 'failed < 1%'";
    assert!(!sandbox.expect(0, gate).stdout.contains("SHA256SUMS"));
    assert!(
        sandbox.expect(0, "retest run --format json").json()["runs"][0]["changed_since_signing"]
            .is_null()
    );

    sandbox.shell("echo >>run/run.json");
    let changed = ["no longer fits its SHA256SUMS: run.json has changed"];
    sandbox.expect(0, gate).prints(&changed);
    sandbox.expect(0, "retest run").prints(&changed).prints(&["changed since signing"]);
    sandbox.expect(0, "compare run run").prints(&changed);
    for reader in
        ["report run", "report run --format csv", "run --like run --simulate vllm --out b"]
    {
        sandbox.expect(0, reader).complains(&changed);
    }
    sandbox.expect(0, "retest .").prints(&["broken"]).prints(&changed);

    // The file keeps its number of records, so only the hashes can show this edit.
    sandbox.shell(r#"sed -i 's/"gateway_retry":false/"gateway_retry":true/' run/executions.jsonl"#);
    sandbox.expect(3, gate).prints(&["not those that were signed (executions.jsonl has changed)"]);
    sandbox.expect(0, "sign run --key key --accept-changes");
    sandbox.expect(0, gate);
}

#[test]
fn the_gate_refuses_a_baseline_that_does_not_verify() {
    let sandbox = signed();
    sandbox.expect(0, "run --like run --simulate vllm --out next");
    let gate = "gate next --baseline run --signers allowed --limit 'failed < 1%'";
    sandbox.expect(0, gate).complains(&["signed by ci"]);
    sandbox.shell("echo >>run/run.json");
    assert_eq!(sandbox.expect(1, gate).complains(&["run.json has changed"]).stdout, "");
}

#[test]
fn the_example_reports_and_the_signed_format_1_runs_verify() {
    let sandbox = Sandbox::new();
    let pairs = ["reports/example", "tests/stored/format-1-signed"];
    for (pair, arm) in pairs.into_iter().flat_map(|pair| [(pair, "before"), (pair, "after")]) {
        let [run, signers] =
            [arm, "allowed_signers"].map(|name| format!("{REPOSITORY}/{pair}/{name}"));
        sandbox.expect(0, &format!("verify '{run}' --signers '{signers}'"));
        assert_standard_tools_accept(&sandbox, &run, &signers, "stormgauge-example");
    }
}
