//! The images of prompts: read from files and checked, or made up.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use imagesize::ImageType;

use crate::config::Images;
use crate::console::excerpt;
use crate::terms::{Purpose, Random};

const LARGEST_IMAGE: u64 = 32 << 20;
/// A made-up image consists of squares of one grey, each this many pixels wide.
const SQUARE: usize = 16;

/// Turns what a record gives for an image into the URL to send. That may be a path from `folder`, a
/// data URL, bare base64, or a web address, which is left for the server to fetch.
pub fn url_of(written: &str, folder: &Path) -> Result<String, String> {
    if written.starts_with("http://") || written.starts_with("https://") {
        return Ok(written.to_owned());
    }
    let path = folder.join(written.strip_prefix("file://").unwrap_or(written));
    let encoded = match written.strip_prefix("data:") {
        Some(rest) => Some(rest.split_once(',').map_or(rest, |(_, data)| data)),
        None => (!written.contains('.') && !path.exists()).then_some(written),
    };
    let name =
        encoded.map_or(path.display().to_string(), |_| format!("`{}`", excerpt(written, 30)));
    let bytes = match encoded {
        Some(data) => BASE64_STANDARD
            .decode(data.trim())
            .map_err(|_| "it is neither a file nor valid base64".to_owned()),
        None => read(&path),
    };
    bytes
        .and_then(|bytes| data_url(&bytes))
        .map_err(|why| format!("the image {name} cannot be read: {why}"))
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    // Opening a pipe or a device could wait for ever.
    if !path.metadata().map_err(|cause| cause.to_string())?.is_file() {
        return Err("it is not a file".to_owned());
    }
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(LARGEST_IMAGE + 1).read_to_end(&mut bytes));
    match read.map_err(|cause| cause.to_string())? as u64 {
        ..=LARGEST_IMAGE => Ok(bytes),
        _ => Err(format!("it is larger than {} MiB", LARGEST_IMAGE >> 20)),
    }
}

fn data_url(bytes: &[u8]) -> Result<String, String> {
    let holds = |marker: &[u8]| memchr::memmem::rfind(bytes, marker).is_some();
    let riff_length =
        bytes.get(4..).and_then(<[u8]>::first_chunk).map(|&length| u32::from_le_bytes(length));
    let (kind, is_whole) = match imagesize::image_type(bytes) {
        Ok(ImageType::Png) => ("png", holds(b"IEND")),
        Ok(ImageType::Jpeg) => ("jpeg", holds(b"\xff\xd9")),
        Ok(ImageType::Gif) => ("gif", bytes.ends_with(b";")),
        Ok(ImageType::Webp) => {
            ("webp", riff_length.is_some_and(|length| u64::from(length) + 8 <= bytes.len() as u64))
        }
        _ => return Err("it is not a PNG, JPEG, GIF or WebP file".to_owned()),
    };
    if imagesize::blob_size(bytes).is_err() || !is_whole {
        return Err("it is cut short or damaged".to_owned());
    }
    Ok(format!("data:image/{kind};base64,{}", BASE64_STANDARD.encode(bytes)))
}

/// Returns data URLs. The same `seed` gives the same images, and another gives others, so that a
/// server's cache of encoded images hits only where it should.
pub fn made_up(Images { width, height, count }: Images, seed: u64) -> Vec<String> {
    let image = |number| {
        let mut random = Random::new(seed, Purpose::Words, [number, 0]);
        let (width, height) = (width as usize, height as usize);
        let mut pixels = Vec::with_capacity(width * height);
        for top in (0..height).step_by(SQUARE) {
            let mut square = |_| [random.between([0, 255]) as u8; SQUARE];
            let row: Vec<u8> =
                (0..width.div_ceil(SQUARE)).flat_map(&mut square).take(width).collect();
            (top..height.min(top + SQUARE)).for_each(|_| pixels.extend(&row));
        }
        let mut file = Vec::new();
        let mut encoder = png::Encoder::new(&mut file, width as u32, height as u32);
        encoder.set_compression(png::Compression::Fastest);
        let written =
            encoder.write_header().and_then(|mut writer| writer.write_image_data(&pixels));
        written.expect("the pixels fit the header, and memory takes any write");
        format!("data:image/png;base64,{}", BASE64_STANDARD.encode(file))
    };
    (0..count).map(image).collect()
}
