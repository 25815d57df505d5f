//! Keeps the buffers of a connection small, since a collector holds them for each host.

use std::{
    marker::PhantomData,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http_body::Frame;
use prost::{Message, bytes::Bytes};
use tonic::{
    Status,
    body::Body,
    codec::{BufferSettings, Codec},
    codegen::{Service, http::Request},
    transport::Channel,
};
use tonic_prost::{ProstDecoder, ProstEncoder};

/// HTTP/2's read buffer starts at 8 KiB and never shrinks. Frames of under half that leave it so.
const FRAME_BYTES: usize = 4000;
/// A stream keeps its buffer while it is open, and tonic's has 8 KiB. It grows for a larger message.
const FIRST_BUFFER_BYTES: usize = 256;
const BATCH_BYTES: usize = 32 << 10;

#[derive(Default)]
pub struct SmallCodec<T, U>(PhantomData<(T, U)>);

impl<T: Message + 'static, U: Message + Default + 'static> Codec for SmallCodec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = ProstDecoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(BufferSettings::new(FIRST_BUFFER_BYTES, BATCH_BYTES))
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstDecoder::new(BufferSettings::new(FIRST_BUFFER_BYTES, BATCH_BYTES))
    }
}

/// A channel that sends each request in short frames.
#[derive(Clone)]
pub struct ShortFrames(pub Channel);

impl Service<Request<Body>> for ShortFrames {
    type Response = <Channel as Service<Request<Body>>>::Response;
    type Error = <Channel as Service<Request<Body>>>::Error;
    type Future = <Channel as Service<Request<Body>>>::Future;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        self.0.call(request.map(|body| Body::new(Slices { body, rest: Bytes::new() })))
    }
}

struct Slices {
    body: Body,
    rest: Bytes,
}

impl http_body::Body for Slices {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        while self.rest.is_empty() {
            match ready!(Pin::new(&mut self.body).poll_frame(context)?).map(Frame::into_data) {
                Some(Ok(data)) => self.rest = data,
                other => return Poll::Ready(other.and_then(Result::err).map(Ok)),
            }
        }
        let length = self.rest.len().min(FRAME_BYTES);
        Poll::Ready(Some(Ok(Frame::data(self.rest.split_to(length)))))
    }
}
