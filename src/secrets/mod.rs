//! Keeps credentials out of every output, also when a server echoes them back.

mod escapes;
mod fields;

use url::Url;

pub use fields::{in_fields, masked_json, serialize_masked};

use crate::console::excerpt;

pub const MASK: &str = "***";

/// A shorter header or query value is a setting such as `1`; masking it would garble messages.
const SHORTEST_SECRET: usize = 4;
const QUOTES: [char; 2] = ['"', '\''];
const LONGEST_QUOTE: usize = 400;

#[derive(Clone, Default)]
pub struct Secrets(Vec<Vec<u8>>);

impl Secrets {
    pub fn add(&mut self, value: &str) {
        // A header value such as `Bearer abc` is as often echoed without its scheme.
        let after_scheme = value.split_once(' ').map(|(_, credential)| credential.trim());
        for value in [Some(value), after_scheme].into_iter().flatten() {
            // In a query, `+` and a space stand for each other.
            let spellings = [value.to_owned(), value.replace(' ', "+"), value.replace('+', " ")];
            let forms = spellings.iter().flat_map(|spelling| escapes::forms(spelling));
            self.0.extend(forms.filter(|form| form.len() >= SHORTEST_SECRET));
        }
        self.0.sort();
        self.0.dedup();
    }

    /// Masks every secret in `text`, however its characters are escaped.
    pub fn mask(&self, text: &str) -> String {
        let mut places = if self.0.is_empty() { Vec::new() } else { escapes::find(text, &self.0) };
        places.sort_by_key(|place| place.start);
        let (mut masked, mut done) = (String::new(), 0);
        for place in places {
            // Secrets that overlap share one mask, so that no part of either is left.
            if let Some(before) = text.get(done..text.floor_char_boundary(place.start)) {
                masked.extend([before, MASK]);
            }
            done = done.max(text.ceil_char_boundary(place.end));
        }
        masked + &text[done..]
    }

    /// Makes a server's message safe to store and show. It masks before it cuts, so that no half of
    /// a key is left.
    pub fn quote(&self, text: &str) -> String {
        excerpt(&self.mask(text), LONGEST_QUOTE)
    }
}

/// Masks exactly these values in `text`, however short they are.
pub fn without(text: &str, secrets: &[&str]) -> String {
    let filled = secrets.iter().filter(|secret| !secret.is_empty());
    filled.fold(text.to_owned(), |text, secret| text.replace(secret, MASK))
}

/// Returns the credential of a URL and the values of its query and fragment, as they are written.
pub fn in_url(url: &Url) -> Vec<&str> {
    // With no password, the user name is the token.
    let credential = url.password().unwrap_or(url.username());
    let pairs = url.query().into_iter().chain(url.fragment()).flat_map(|all| all.split('&'));
    let values = pairs.map(|pair| pair.split_once('=').map_or(pair, |(_, value)| value));
    values.chain([credential]).filter(|value| !value.is_empty()).collect()
}

pub fn masked_url(url: &Url) -> String {
    let mut shown = url.clone();
    // A fragment is never sent, so a stored address works without it.
    shown.set_fragment(None);
    if !url.username().is_empty() || url.password().is_some() {
        let _ = shown.set_password(None);
        let _ = shown.set_username(MASK);
    }
    if let Some(query) = url.query() {
        let mask = |pair: &str| match pair.split_once('=') {
            Some((name, _)) => format!("{name}={MASK}"),
            None => MASK.to_owned(),
        };
        shown.set_query(Some(&query.split('&').map(mask).collect::<Vec<_>>().join("&")));
    }
    shown.as_str().trim_end_matches('/').to_owned()
}

/// Finds the credentials in a command line: the values of names like `--api-key` or `HF_TOKEN`,
/// what follows `Bearer` or `Basic`, and those inside URLs.
pub fn in_command<'a>(arguments: impl IntoIterator<Item = &'a String>) -> Vec<&'a str> {
    // Arguments are split into words, because one may be a whole shell script.
    let words = arguments.into_iter().flat_map(|argument| argument.split_whitespace());
    let mut found = Vec::new();
    let (mut after_secret_flag, mut after_scheme) = (false, false);
    for word in words.map(|word| word.trim_matches(QUOTES)) {
        found.extend(in_written_url(word));
        if let Some((name, value)) = word.split_once('=')
            && names_a_secret(name)
            && !after_scheme
        {
            found.push(value.trim_matches(QUOTES));
        } else if word.starts_with('-') {
            after_secret_flag = names_a_secret(word);
        } else if after_secret_flag || after_scheme {
            found.push(word);
        }
        let label = word.rsplit(['=', '"', '\'']).next().unwrap_or(word).to_ascii_lowercase();
        after_scheme = ["bearer", "basic"].contains(&label.as_str())
            || label.strip_suffix(':').is_some_and(names_a_secret);
    }
    found
}

/// Finds the credential, and the query values with secret names, of a URL anywhere in `word`.
fn in_written_url(word: &str) -> Vec<&str> {
    let Some((_, rest)) = word.split_once("://") else { return Vec::new() };
    let user = rest.split('/').next().and_then(|host| host.rsplit_once('@')).map(|(user, _)| user);
    let credential = user.map(|user| user.split_once(':').map_or(user, |(_, password)| password));
    let pairs = rest.split(['?', '&', '#']).skip(1).filter_map(|pair| pair.split_once('='));
    let values = pairs.filter(|(name, _)| names_a_secret(name)).map(|(_, value)| value);
    values.chain(credential).collect()
}

pub fn names_a_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let endings = ["key", "keys", "token", "secret", "password"];
    name == "-hft" || endings.iter().any(|end| name.ends_with(end))
}

/// Returns what a command of the user's could print: the secrets in its arguments, and those in our
/// environment, which it inherits.
pub fn of_child(command: &[String]) -> Secrets {
    let mut secrets = Secrets::default();
    in_command(command).into_iter().for_each(|secret| secrets.add(secret));
    let variables = std::env::vars_os().filter(|(name, _)| names_a_secret(&name.to_string_lossy()));
    variables.for_each(|(_, value)| secrets.add(&value.to_string_lossy()));
    secrets
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn a_secret_is_masked_in_every_spelling_and_before_a_cut() {
        let mut secrets = Secrets::default();
        secrets.add("Bearer s3/\"cret");
        let echoed = r#"a s3/"cret b s3%2F%22cret c s3/\"cret"#;
        assert_eq!(secrets.mask(echoed), "a *** b *** c ***");
        let long = format!("{}s3/\"cret", "x".repeat(LONGEST_QUOTE - 3));
        assert!(!secrets.quote(&long).contains("s3"));
    }

    #[test]
    fn a_secret_is_masked_whichever_characters_are_escaped_and_however_often() {
        let ways: [fn(char) -> String; 7] = [
            String::from,
            |symbol| symbol.to_string().bytes().map(|byte| format!("%{byte:02X}")).collect(),
            |symbol| symbol.to_string().bytes().map(|byte| format!("%{byte:02x}")).collect(),
            |symbol| {
                let mut units = [0; 2];
                symbol.encode_utf16(&mut units).iter().map(|one| format!("\\u{one:04x}")).collect()
            },
            |symbol| format!("{}{symbol}", if "/\"\\".contains(symbol) { "\\" } else { "" }),
            |symbol| format!("&#{};", u32::from(symbol)),
            |symbol| match symbol {
                '/' => "&sol;".to_owned(),
                '&' => "&amp;".to_owned(),
                _ => format!("&#x{:X};", u32::from(symbol)),
            },
        ];
        let mut random = ChaCha8Rng::seed_from_u64(1);
        for secret in ["sk-live/Zq8+a_b.c==", "pä\"s&s wörd🔑"] {
            let mut secrets = Secrets::default();
            secrets.add(secret);
            for case in 0..600 {
                let mut way = || ways[random.next_u32() as usize % ways.len()];
                let mut echo: String = secret.chars().map(|symbol| way()(symbol)).collect();
                // Each proxy on the way escapes the punctuation again, in a way of its own.
                for again in (0..case % 3).map(|_| way()) {
                    let escape = |symbol: char| match symbol.is_ascii_punctuation() {
                        true => again(symbol),
                        false => symbol.into(),
                    };
                    echo = echo.chars().map(escape).collect();
                }
                let text = format!("é%20\\n<{echo}>&lt;{echo} 100%");
                assert_eq!(secrets.mask(&text), "é%20\\n<***>&lt;*** 100%", "{text}");
            }
        }
    }

    #[test]
    fn a_secret_that_looks_escaped_or_overlaps_another_is_masked_whole() {
        let mut secrets = Secrets::default();
        ["ab%2Fcd\\n/e", "first+key", "key-second"].into_iter().for_each(|one| secrets.add(one));
        let echoes = [r"ab%2Fcd\\n\/e", "ab%252Fcd%5Cn/e", "first key", "first%2Bkey-second"];
        assert_eq!(echoes.map(|echo| secrets.mask(echo)), [MASK; 4]);
        assert_eq!(
            secrets.mask(r"\u \ud83d &#; &#x110000; %z \"),
            r"\u \ud83d &#; &#x110000; %z \"
        );
    }

    #[test]
    fn keys_in_a_command_are_found_and_token_counts_are_not() {
        let command = ["sh", "-c", "HF_TOKEN=aa vllm --api-key bb 'cc' --max-tokens 9 --key=dd"];
        assert_eq!(in_command(&command.map(String::from)), ["aa", "bb", "cc", "dd"]);
        let command =
            ["-mu", "https://u:aa@h/m?x=1&token=bb", "Authorization: Bearer cc", "X-Key: dd"];
        assert_eq!(in_command(&command.map(String::from)), ["bb", "aa", "cc", "dd"]);
    }
}
