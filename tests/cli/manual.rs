//! Runs the commands in the README and the manual, and parses the examples in `--help`.

use std::fs;

use crate::harness::{Mock, REPOSITORY, Sandbox};

/// This shell function wraps `stormgauge`. It sends load to a small simulated server, because a
/// page's runs would take many minutes on a real one. Shards run one after another against a
/// scripted server, without `--start-at`. `gate` and `retest` may also exit with 1 or 3.
const SHIM: &str = r#"
binary=$0
has() { case " $arguments " in *" $1 "*) ;; *) return 1 ;; esac; }
stormgauge() {
  arguments=$*
  case $1 in learn) "$binary" "$@"; return ;; esac
  "$binary" "$@" --help >/dev/null
  for word do
    shift
    case $word in --confirm | --start-at | "${start-}") ;; *) set -- "$@" "$word" ;; esac
  done
  case $1 in run | find) has --simulate || has --shard || set -- "$@" --simulate "$HOME/small.toml" ;; esac
  case $1 in find) has capacity || has depth || has --seeds || set -- "$@" --seeds 1 ;; esac
  case $1 in
    gateway | serve)
      has --listen || set -- "$@" --listen 0
      rm -f "$HOME/gateway.log"
      "$binary" "$@" >"$HOME/gateway.log" 2>&1 &
      until grep -qs Listening "$HOME/gateway.log" || ! kill -0 $!; do sleep 0.05; done
      kill -TERM $! || cat "$HOME/gateway.log" >&2
      wait $! ;;
    gate | retest) "$binary" "$@" || case $? in 1 | 3) ;; *) return 1 ;; esac ;;
    *) "$binary" "$@" ;;
  esac
}"#;

/// This script creates the files that the pages assume the reader has. `RUNS` lists the runs that
/// are made for a page that uses them without making them.
const FILES: &str = r#"
mkdir -p reports .ssh
cp -R "$REPOSITORY/examples" "$REPOSITORY/workloads" "$REPOSITORY/pinned" .
cp -R "$REPOSITORY/reports/example" reports
ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519
echo "ci $(cat .ssh/id_ed25519.pub)" >allowed_signers
printf 'kind = "llamacpp"\nslots = 4\nstep = "10ms"\nprefill_tokens_per_s = 150\n' | tee small.toml >server.toml
for name in w old new; do printf 'extend = "workloads/chat.toml"\nrepeats.cold = 0\n' >$name.toml; done
printf 'server.url = "%s"\nprompts.synthetic.words = 9\nphase = [{ name = "all", burst = 4 }]\n' "$SERVER" >load.toml
cp workloads/policies/one-owner.toml my-fix.toml
cp "$REPOSITORY/tests/imported/vllm-bench.json" result.json
printf 'TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46,37,4\n2023-11-16 18:15:50,39,9\n' >azure.csv
"#;
/// This stands in for the example client, whose package only the tests in `real` have.
const CLIENT: &str = r#"curl -s -m 1 -d '{"prompt":"a"}' {url}/completions"#;
const RUNS: [(&str, &str); 4] = [
    ("reports/before", "w.toml"),
    ("reports/after", "w.toml"),
    ("reports/calm", "workloads/calm.toml"),
    ("reports/baseline", "workloads/latency-gate.toml"),
];

/// Returns a page's `sh` blocks, each wrapped in a subshell. Lines that call `cargo` or a `ci/`
/// script are dropped, because those have their own tests.
fn blocks(page: &str) -> Vec<String> {
    let block = |rest: &str| {
        let script = rest.split("```").next().unwrap().replace("\\\n", " ");
        let is_ours = |line: &&str| !line.starts_with("cargo ") && !line.starts_with("ci/");
        format!("(\n:\n{}\n)", script.lines().filter(is_ours).collect::<Vec<_>>().join("\n"))
    };
    page.split("```sh\n").skip(1).map(block).collect()
}

#[test]
fn the_commands_on_every_page_run() {
    let manual =
        fs::read_dir(format!("{REPOSITORY}/docs")).unwrap().map(|page| page.unwrap().path());
    let readmes =
        ["README.md", "reports/README.md"].map(|name| format!("{REPOSITORY}/{name}").into());
    let (server, mut commands) = (Mock::answering(), 0);
    for page in manual.filter(|path| path.extension().unwrap() == "md").chain(readmes) {
        let mut script = blocks(&fs::read_to_string(&page).unwrap()).join("\n");
        if script.is_empty() {
            continue;
        }
        commands += script.matches("stormgauge ").count();
        for address in ["http://127.0.0.1:8080", "http://127.0.0.1:8000", "\"$URL\""] {
            script = script.replace(address, &server.url);
        }
        let script = script
            .replace("--url URL", &format!("--url {}", server.url))
            .replace("--listen 8100", "--listen 0")
            .replace("--listen 8200", "--listen 0")
            .replace("python3 examples/one_call.py", CLIENT);
        assert!(!script.replace(&server.url, "").contains("://"), "{page:?} names another server");
        let is_needed = |(run, _): &&(&str, &str)| {
            script.contains(run) && !script.contains(&format!("--out {run}"))
        };
        let make = |(run, workload): &(&str, &str)| {
            format!(
                "stormgauge run {workload} --out {run}\nstormgauge sign {run} --key .ssh/id_ed25519\n"
            )
        };
        let runs: String = RUNS.iter().filter(is_needed).map(make).collect();
        let sandbox = Sandbox::new().env("REPOSITORY", REPOSITORY).env("SERVER", &server.url);
        sandbox.shell(&format!(
            "export HOME=$PWD\n{SHIM}\n{FILES}\n{runs}\necho '{}'\n{script}",
            page.display()
        ));
    }
    assert!(commands > 30, "only {commands} commands were found");
}

#[test]
fn every_command_has_examples_that_parse_and_is_completed_by_the_shells() {
    let sandbox = Sandbox::new();
    let scripts = ["bash", "zsh", "fish"]
        .map(|shell| sandbox.expect(0, &format!("completions {shell}")).stdout);
    let (mut commands, mut without_examples) = (vec![String::new()], Vec::new());
    while let Some(command) = commands.pop() {
        let help = sandbox.expect(0, &format!("{command} --help")).stdout;
        let section = |title: &str| {
            let lines = help.lines().skip_while(move |line| *line != title).skip(1);
            lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>()
        };
        for line in section("Commands:").into_iter().filter(|line| !line.starts_with("   ")) {
            let name = line.split_whitespace().next().unwrap();
            assert!(scripts.iter().all(|script| script.contains(name)), "{name}");
            commands.extend((name != "help").then(|| format!("{command} {name}")));
        }
        let examples = section("Examples:");
        for example in &examples {
            let arguments = example.split_once("stormgauge ").unwrap().1;
            let arguments = arguments.split(" > ").next().unwrap();
            // What follows `--` is another program's, and `--help` must not become a part of it.
            let own = arguments.split(" -- ").next().unwrap();
            sandbox.expect(0, &format!("{own} --help"));
        }
        if !examples.iter().any(|example| example.contains(&format!("stormgauge{command}"))) {
            without_examples.push(command);
        }
    }
    assert_eq!(without_examples, [""; 0]);
    sandbox.write("bash", &scripts[0]);
    let complete = "source ./bash; COMP_WORDS=(stormgauge find ti); COMP_CWORD=2; _stormgauge stormgauge ti find; echo $COMPREPLY";
    assert_eq!(sandbox.shell(&format!("bash -c '{complete}'")), "tipping-point\n");
}
