use std::time::Duration;

use chrono::DateTime;

use crate::api::stream::Decoder;
use crate::secrets::Secrets;
use crate::sim::{Inference, ServerProfile, Usage};
use crate::terms::{Api, Ending, Hint};
use crate::units::Time;

#[test]
fn the_decoder_reads_every_style_with_its_counts_streamed_or_not() {
    let body = br#"{"prompt":"Hi","max_tokens":3,"stream_options":{"include_usage":true}}"#;
    let routes = [
        "/v1/chat/completions",
        "/v1/completions",
        "/api/chat",
        "/api/generate",
        "/v1/messages",
        "/v1/responses",
    ];
    for (route, streams) in routes.into_iter().flat_map(|route| [(route, true), (route, false)]) {
        let (profile, place) = (ServerProfile::named("llamacpp").unwrap(), Api::at(route).unwrap());
        let mut writer = Inference::read(&profile, 1, place, streams, body).unwrap().writer;
        let (prefill, decode, now) =
            (Duration::from_millis(7), Duration::from_millis(9), DateTime::UNIX_EPOCH);
        let usage = Usage {
            streamed: streams,
            prompt_tokens: 40,
            cached_tokens: 16,
            output_tokens: 3,
            prefill,
            decode,
        };
        let tokens: String = (0..3).filter(|_| streams).map(|_| writer.token(now)).collect();
        let reply = tokens + &writer.ending(now, usage, Duration::ZERO);
        let mut decoder = Decoder::new(place.0, Time::ZERO, streams, true);
        decoder.headers(200, Hint::default());
        let ending = decoder
            .feed(reply.as_bytes(), Time::ZERO)
            .unwrap_or_else(|| decoder.finish(Time::ZERO, None));
        let seen = decoder.observed(Time::ZERO, &Secrets::default());
        assert_eq!(
            (ending, seen.prompt_tokens, seen.output_tokens),
            (Ending::Completed, Some(40), Some(3)),
            "{reply}"
        );
        let answer = seen.answer.unwrap();
        assert!(answer.starts_with("Simulated: ") && answer.split(' ').count() == 3, "{answer}");
    }
}
