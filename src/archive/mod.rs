//! Signs and verifies stored runs, and tells when one needs a retest.

mod key;
pub mod retest;
pub mod review;
mod signers;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use ssh_key::{HashAlg, LineEnding, PrivateKey, PublicKey, SshSig};

pub use key::{KeySource, load_key};
pub use signers::Signers;

use crate::error::{Error, Exit, Result};
use crate::files;
use crate::record::HEADER;
use crate::record::manifest::{MANIFEST, Manifest, SIGNATURE, read_small};
use crate::units::counted;

/// The namespace keeps a signature made for anything else, such as a commit, from being accepted.
const NAMESPACE: &str = "stormgauge";
const DEEPEST_RUN: usize = 4;

/// Says who signed a folder, and how many files the signature covers.
pub struct Verified {
    pub signer: String,
    pub files: usize,
}

/// Signs a folder and returns the number of files. Unless `accept_changes` is set, it refuses a
/// folder that has changed since it was last signed.
pub fn sign(folder: &Path, key: &PrivateKey, accept_changes: bool) -> Result<usize> {
    let (manifest, faults) = Manifest::of_folder(folder);
    if !faults.is_empty() {
        let words = format!("{} cannot be signed:{}", folder.display(), listed(&faults));
        let cure = "a signed run holds only plain files; remove or rename these";
        return Err(Error::input(words).help(cure));
    }
    if let Ok(earlier) = read_small(&folder.join(MANIFEST))
        && !accept_changes
    {
        let (earlier, mut changes) = Manifest::parse(&earlier);
        changes.extend(earlier.changes(&manifest).iter().map(ToString::to_string));
        if !changes.is_empty() {
            let (folder, changes) = (folder.display(), listed(&changes));
            let words = format!("{folder} has changed since it was signed:{changes}");
            return Err(Error::new(Exit::No, words)
                .help("if you vouch for it as it is now, add --accept-changes"));
        }
    }
    let text = manifest.to_string();
    let signature = key
        .sign(NAMESPACE, HashAlg::Sha512, text.as_bytes())
        .and_then(|signature| signature.to_pem(LineEnding::LF));
    let signature = signature.map_err(|cause| {
        Error::input(format!("this {} key cannot sign here: {cause}", key.algorithm()))
            .help("use an Ed25519, ECDSA or RSA key that is not held by a security key")
    })?;
    files::replace(&folder.join(MANIFEST), &text)?;
    files::replace(&folder.join(SIGNATURE), &signature)?;
    Ok(manifest.file_count())
}

/// Checks a folder's signature and hashes. The records are never parsed, so that no later change to
/// the analysis can make an old run look forged.
pub fn verify(folder: &Path, signers: &Signers) -> Result<Verified> {
    if !folder.is_dir() {
        return Err(Error::input(format!("there is no folder {}", folder.display()))
            .help("name a run folder"));
    }
    let refuse = |faults: &[String]| {
        Error::new(Exit::No, format!("{} does not verify:{}", folder.display(), listed(faults)))
    };
    let read = |name| {
        read_small(&folder.join(name)).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => refuse(&[format!("{name} is missing, so it is not signed")]),
            _ => refuse(&[format!("{name} cannot be read: {cause}")]),
        })
    };
    let (text, signature) = (read(MANIFEST)?, read(SIGNATURE)?);
    let signer = signer_of(&text, &signature, signers);
    let (signed, bad_lines) = Manifest::parse(&text);
    let (found, unlistable) = Manifest::of_folder(folder);
    let changes = signed.changes(&found).iter().map(ToString::to_string).collect();
    let faults =
        [signer.clone().err().into_iter().collect(), bad_lines, unlistable, changes].concat();
    match signer {
        Ok(signer) if faults.is_empty() => Ok(Verified { signer, files: signed.file_count() }),
        _ => Err(refuse(&faults)),
    }
}

/// Says how a signed folder's signature fails to fit its list of hashes, whoever made it.
pub fn forgery(folder: &Path) -> Option<String> {
    signed_list(folder).and_then(|[manifest, signature]| signing_key(&manifest, &signature)).err()
}

/// Returns who signed a folder's list of hashes. It does not hold the files to that list.
pub fn signer(folder: &Path, signers: &Signers) -> Result<String, String> {
    signed_list(folder).and_then(|[manifest, signature]| signer_of(&manifest, &signature, signers))
}

fn signed_list(folder: &Path) -> Result<[Vec<u8>; 2], String> {
    let read = |name| {
        read_small(&folder.join(name)).map_err(|cause| format!("{name} cannot be read: {cause}"))
    };
    Ok([read(MANIFEST)?, read(SIGNATURE)?])
}

fn signing_key(manifest: &[u8], signature: &[u8]) -> Result<PublicKey, String> {
    let signature = SshSig::from_pem(signature).map_err(|_| format!("{SIGNATURE} is damaged"))?;
    if signature.namespace() != NAMESPACE {
        return Err(format!("{SIGNATURE} was made for another namespace than `{NAMESPACE}`"));
    }
    let key = PublicKey::from(signature.public_key().clone());
    key.verify(NAMESPACE, manifest, &signature).map_err(|_| {
        format!("the signature does not fit {MANIFEST}: one of the two has changed")
    })?;
    Ok(key)
}

fn signer_of(manifest: &[u8], signature: &[u8], signers: &Signers) -> Result<String, String> {
    let key = signing_key(manifest, signature)?;
    // Anyone can sign with a key of their own, so the key must also be among the trusted signers.
    let fingerprint = key.fingerprint(HashAlg::Sha256);
    match signers.owner_of(key.key_data()) {
        Ok(owner) => Ok(format!("{owner} ({fingerprint})")),
        Err(why) => Err(format!("it is signed with the untrusted key {fingerprint}, {why}")),
    }
}

fn listed(faults: &[String]) -> String {
    const SHOWN: usize = 20;
    let hidden = faults.len().saturating_sub(SHOWN) as u64;
    let more = (hidden > 0).then(|| format!("and {}", counted(hidden, "more fault")));
    faults.iter().take(SHOWN).chain(&more).map(|fault| format!("\n  {fault}")).collect()
}

pub fn has_signature(folder: &Path) -> bool {
    folder.join(SIGNATURE).exists()
}

/// Returns the folder itself if it is a run, and otherwise every run beneath it, sorted by path.
pub fn runs_in(folder: &Path) -> Result<Vec<PathBuf>> {
    fn gather(folder: &Path, depth: usize) -> Vec<PathBuf> {
        if folder.join(HEADER).exists() {
            return vec![folder.to_owned()];
        }
        let entries =
            fs::read_dir(folder).into_iter().flatten().flatten().filter(|_| depth < DEEPEST_RUN);
        entries.flat_map(|entry| gather(&entry.path(), depth + 1)).collect()
    }
    let mut runs = gather(folder, 0);
    runs.sort();
    if runs.is_empty() {
        return Err(Error::input(format!("{} holds no run", folder.display()))
            .help("name a folder that `stormgauge run` wrote, or one above it"));
    }
    Ok(runs)
}
