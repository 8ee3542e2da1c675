//! Runs the commands in the README and the manual, and the examples in `--help`.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::{Mock, REPOSITORY, Sandbox};

/// This shell function wraps `stormgauge`. It sends load to a small simulated server, because a
/// page's runs would take many minutes on a real one. Shards run one after another against a
/// scripted server, without `--start-at`. Gates and `retest` may also exit with 1 or 3.
/// A checkup takes minutes, so its flags are only parsed, and its folder is copied from `$CHECKUP`.
const SHIM: &str = r#"
binary=$0
mpirun() {
  PATH="${binary%/*}:$PATH" OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 command mpirun \
    --oversubscribe --mca oob_tcp_if_include lo --mca plm isolated "$@"
}
has() { case " $arguments " in *" $1 "*) ;; *) return 1 ;; esac; }
stormgauge() {
  arguments=$*
  case $1 in learn) "$binary" "$@"; return ;; esac
  "$binary" "$@" --help >/dev/null
  case $1 in checkup)
    for word do [ "${last-}" != --out ] || [ -z "$CHECKUP" ] || cp -R "$CHECKUP" "$word"; last=$word; done
    return ;;
  esac
  # The simulated server below would hide that a built-in workload has no address.
  case $1 in run | find)
    has --url || has --like || { has --simulate && ! has --confirm; } || [ -e "$2" ] || [ -e "$3" ] ;;
  esac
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
    *) "$binary" "$@" || case $?$1 in [13]gate | [13]retest) ;; [13]run) has --until-decided ;; *) return 1 ;; esac ;;
  esac
}"#;

/// This script creates the files that the pages assume the reader has. `RUNS` lists the runs that
/// are made for a page that uses them without making them.
const FILES: &str = r#"
mkdir -p reports .ssh
cp -R "$REPOSITORY/examples" .
cp examples/stall/stall.toml .
cp -R "$REPOSITORY/reports/example" reports
ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519
echo "ci $(cat .ssh/id_ed25519.pub)" >allowed_signers
cp small.toml server.toml
SIGNING_KEY=$(cat .ssh/id_ed25519) && export SIGNING_KEY
for name in w old new; do printf 'extend = "chat"\nserver.url = "%s"\nrepeats.cold = 0\n' "$SERVER" >$name.toml; done
printf 'server.url = "%s"\nprompts.synthetic.words = 9\nrepeats = { cold = 0, warm = 1 }\nphase = [{ name = "all", burst = 4 }]\n' "$SERVER" >load.toml
stormgauge print policy one-owner >my-fix.toml
for name in result rate-2 rate-8; do cp "$REPOSITORY/tests/imported/vllm-bench.json" $name.json; done
printf 'input_tokens,output_tokens,sent_s,first_token_s,end_s\n9,4,0,0.1,0.5\n' >requests.csv
printf 'TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46,37,4\n2023-11-16 18:15:50,39,9\n' >azure.csv
"#;
/// This stands in for the example client, whose package only the tests in `real` have.
const CLIENT: &str = r#"curl -s -m 1 -d '{"prompt":"a"}' {url}/completions"#;
const SMALL_SERVER: &str =
    "kind = 'llamacpp'\nslots = 4\nstep = '10ms'\nprefill_tokens_per_s = 150";
const RUNS: [(&str, &str); 5] = [
    ("reports/tonight", "w.toml"),
    ("reports/before", "w.toml"),
    ("reports/after", "w.toml"),
    ("reports/calm", "calm --url $SERVER"),
    ("reports/baseline", "latency-gate --url $SERVER"),
];

/// These make the other folders that an example uses, and each is named by the words that need it.
const FOLDERS: [(&str, &str); 2] = [
    (
        "merge parts/0",
        "for n in 0 1; do stormgauge run load.toml --shard $n/2 --out parts/$n; done",
    ),
    (
        "--from reports/monday",
        r#"echo "fault = [{ kind = 'errors', at = '0s', duration = '1h' }]" >errors.toml
"$binary" serve --faults errors.toml --record reports/monday --listen 0 >serve.log 2>&1 &
until grep -qs Listening serve.log || ! kill -0 $!; do sleep 0.05; done
curl -s --retry 2 -A OpenAI/Python -d '{"prompt":"a"}' "$(grep -o 'http://[0-9.:]*' serve.log | head -1)/v1/completions"
kill -TERM $! && wait $!"#,
    ),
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

/// Runs a script as a reader would. With `has_files`, the reader has the files
/// and runs that the script uses without making them. Otherwise the folder holds only their prompts.
fn follow(title: &str, script: &str, has_files: bool, checkup: &Path) {
    let server = Mock::answering();
    let mut script = script.replace("--url URL", "--url \"$URL\"");
    for address in
        ["http://127.0.0.1:8080", "http://127.0.0.1:8000", "http://127.0.0.1:11434", "\"$URL\""]
    {
        script = script.replace(address, &server.url);
    }
    for client in [
        "python3 examples/one_call.py",
        "python3 one_call.py",
        "node one-call.mjs --base-url {url}",
    ] {
        script = script.replace(client, CLIENT);
    }
    let script = script
        .replace("--listen 8100", "--listen 0")
        .replace("--listen 8200", "--listen 0")
        .replace("smollm2:135m", "tiny");
    assert!(!script.replace(&server.url, "").contains("://"), "{title} names another server");
    let is_needed = |(run, _): &&(&str, &str)| {
        has_files && script.contains(run) && !script.contains(&format!("--out {run}"))
    };
    let make = |(run, workload): &(&str, &str)| {
        format!(
            "stormgauge run {workload} --out {run}\nstormgauge sign {run} --key .ssh/id_ed25519\n"
        )
    };
    let mut runs: String = RUNS.iter().filter(is_needed).map(make).collect();
    let is_lacking = |words| has_files && script.contains(words) && script.lines().count() == 1;
    runs.extend(FOLDERS.iter().filter(|(words, _)| is_lacking(*words)).map(|(_, make)| *make));
    let sandbox = Sandbox::new()
        .env("REPOSITORY", REPOSITORY)
        .env("SERVER", &server.url)
        .env("CHECKUP", checkup.to_str().unwrap());
    sandbox.write("prompts.jsonl", "{\"prompt\": \"Where is my invoice?\"}\n");
    sandbox.write("small.toml", SMALL_SERVER);
    let files = if has_files { FILES } else { "" };
    sandbox
        .shell(&format!("export HOME=$PWD\n{SHIM}\n{files}\n{runs}\necho \"{title}\"\n{script}"));
}

fn pages_in(folder: &str) -> impl Iterator<Item = PathBuf> {
    let all =
        fs::read_dir(format!("{REPOSITORY}/{folder}")).unwrap().map(|page| page.unwrap().path());
    all.filter(|path| path.extension().is_some_and(|extension| extension == "md"))
}

/// Follows each page, and returns how many commands they have.
fn follow_pages(pages: impl Iterator<Item = PathBuf>, has_files: bool, checkup: &Path) -> usize {
    let follow_page = |page: PathBuf| {
        let script = blocks(&fs::read_to_string(&page).unwrap()).join("\n");
        if !script.is_empty() {
            follow(&page.display().to_string(), &script, has_files, checkup);
        }
        script.matches("stormgauge ").count()
    };
    pages.map(follow_page).sum()
}

/// The test of `checkup` calls this, because the guides go on from the folder of a real one.
pub fn follow_the_readme_and_the_guides(checkup: &Path) {
    let pages = pages_in("docs/guides").chain([format!("{REPOSITORY}/README.md").into()]);
    assert!(follow_pages(pages, false, checkup) > 20);
}

#[test]
fn the_commands_on_every_reference_page_run() {
    assert!(follow_pages(pages_in("docs").chain(pages_in("reports")), true, "".as_ref()) > 30);
}

#[test]
fn every_command_has_examples_that_run_and_is_completed_by_the_shells() {
    let sandbox = Sandbox::new();
    let scripts = ["bash", "zsh", "fish"]
        .map(|shell| sandbox.expect(0, &format!("completions {shell}")).stdout);
    let (mut commands, mut without_examples) = (vec![String::new()], Vec::new());
    let mut followed = std::collections::BTreeSet::new();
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
        for example in examples.iter().filter(|&&example| followed.insert(example.to_owned())) {
            follow(&command, example, true, "".as_ref());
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
