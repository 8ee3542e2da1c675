//! Takes the fields of a record that `prompts.own_fields` asks for: its model, limit and images.

use std::path::Path;

use serde_json::Value;

use crate::config::OwnField;
use crate::input::Fields;
use crate::prompts::images::url_of;
use crate::terms::{Prompt, add_images, image_part};

const LIMITS: [&str; 5] =
    ["max_tokens", "max_completion_tokens", "max_output_tokens", "output_length", "output_len"];
const IMAGES: [&str; 6] =
    ["image", "images", "image_url", "image_urls", "image_path", "image_paths"];
/// LLaVA's dialogues mark the place of an image so.
const MARKER: &str = "<image>";
const LONGEST_MODEL_NAME: usize = 200;

#[derive(Clone, Copy)]
pub struct Asked<'a> {
    pub fields: &'a [OwnField],
    /// The paths of images start from this folder.
    pub folder: &'a Path,
}

#[derive(Default)]
pub struct Own {
    pub model: Option<String>,
    pub max_tokens: Option<u64>,
}

impl Asked<'_> {
    pub fn take(self, fields: &mut Fields) -> Result<Own, String> {
        let mut take = |field, names: &[&str]| {
            self.fields.contains(&field).then(|| fields.take_any(names)).flatten()
        };
        let model = take(OwnField::Model, &["model"]).map(|model| {
            let name =
                model.as_str().map(str::trim).filter(|name| name.len() <= LONGEST_MODEL_NAME);
            name.map(str::to_owned).ok_or("`model` must be the name of a model")
        });
        let max_tokens = take(OwnField::MaxTokens, &LIMITS).map(|limit| {
            // A table holds its numbers as text.
            let tokens = limit.as_f64().or_else(|| limit.as_str()?.trim().parse().ok());
            let tokens = tokens.filter(|&tokens| {
                tokens.fract() == 0.0 && (1.0..=i32::MAX.into()).contains(&tokens)
            });
            tokens
                .map(|tokens| tokens as u64)
                .ok_or("the limit on tokens must be a whole number from 1")
        });
        Ok(Own {
            model: model.transpose()?.filter(|name| !name.is_empty()),
            max_tokens: max_tokens.transpose()?,
        })
    }

    /// Turns every image of the record into an `image_url` part of a message. One that stands beside
    /// the messages takes the place of a bare `{"type": "image"}`, or else opens the first question.
    pub fn place_images(self, messages: &mut [Value], fields: &mut Fields) -> Result<(), String> {
        if !self.fields.contains(&OwnField::Images) {
            return Ok(());
        }
        let beside =
            self.urls(&IMAGES.into_iter().filter_map(|name| fields.take(name)).collect())?;
        let mut beside = beside.into_iter();
        for message in messages.iter_mut().filter(|message| message.is_object()) {
            let parts =
                message.get_mut("content").and_then(Value::as_array_mut).into_iter().flatten();
            for part in parts.filter(|part| part["type"] == "image" || part["type"] == "image_url")
            {
                let url = self.urls(part)?.pop().or_else(|| beside.next());
                let detail = part["image_url"].get("detail").cloned();
                *part = image_part(&url.ok_or("a message has a place for an image, but no image")?);
                detail.into_iter().for_each(|detail| part["image_url"]["detail"] = detail);
            }
            let own = message.as_object_mut().and_then(|fields| fields.shift_remove("images"));
            add_images(message, &self.urls(&own.unwrap_or_default())?);
        }
        let rest: Vec<_> = beside.collect();
        let first = messages.iter_mut().find(|message| message["role"] == "user");
        if let Some(first) = first.filter(|_| !rest.is_empty()) {
            if first["content"].is_string() {
                first["content"] = Prompt::text_of(first).replace(MARKER, "").trim().into();
            }
            add_images(first, &rest);
        }
        Ok(())
    }

    fn urls(self, written: &Value) -> Result<Vec<String>, String> {
        match written {
            Value::Null => Ok(Vec::new()),
            Value::String(text) if text.trim().is_empty() => Ok(Vec::new()),
            Value::String(text) => Ok(vec![url_of(text.trim(), self.folder)?]),
            Value::Array(items) => Ok(items
                .iter()
                .map(|item| self.urls(item))
                .collect::<Result<Vec<_>, _>>()?
                .concat()),
            Value::Object(fields) => {
                let names =
                    ["image_url", "image", "url", "bytes", "path", "contents", "source", "data"];
                match names
                    .into_iter()
                    .find_map(|name| fields.get(name).filter(|one| !one.is_null()))
                {
                    Some(inner) => self.urls(inner),
                    None if fields.contains_key("type") => Ok(Vec::new()),
                    None => Err("an image has no `url` and no `path`".to_owned()),
                }
            }
            _ => Err("an image must be a path, a URL or base64".to_owned()),
        }
    }
}
