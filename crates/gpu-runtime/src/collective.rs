//! The thunk that exchanges bytes with other GPUs.

use executable::{Buffer, Communicator, ExecuteError, Transfers};
use hlo_ir::{ArrayShape, ElementType};
use runtime_core::BoundCollective;

use crate::commands::CommandStream;
use crate::device::{DeviceError, Message, Stream};

/// # Safety
/// The bases of `commands` are those of the collective's program, and its stream is connected through `communicator`.
pub(crate) unsafe fn run(
    collective: &BoundCollective,
    name: &str,
    commands: &mut CommandStream<'_>,
    communicator: Option<&dyn Communicator>,
) -> Result<(), ExecuteError> {
    let &BoundCollective { ref exchange, input, input_bytes, output, output_bytes, .. } = collective;
    if input_bytes == 0 || output_bytes == 0 {
        return Ok(());
    }
    let (input, output) = (commands.bases.address(input), commands.bases.address(output));
    let device = communicator.map_or(0, Communicator::device);
    let Transfers { sends, sources } = exchange.transfers(device, input_bytes);
    let size_bytes = output_bytes / sources.len().max(1);
    let sends = sends.into_iter().map(|(peer, part)| Message {
        peer,
        address: input + part.start as u64,
        size_bytes: part.len(),
    });
    let receives = sources.iter().enumerate().map(|(at, &peer)| Message {
        peer,
        address: output + (at * size_bytes) as u64,
        size_bytes,
    });
    let (own_sends, sends): (Vec<_>, Vec<_>) = sends.partition(|message| message.peer == device);
    let (own_receives, receives): (Vec<_>, Vec<_>) = receives.partition(|message| message.peer == device);
    let on_device = |error: DeviceError| ExecuteError::from(error.at(name));
    // SAFETY: every range is a part of a slice that was bound, and the input does not overlap the output.
    unsafe {
        if sources.is_empty() {
            commands.stream.memset(output, 0, output_bytes).map_err(on_device)?;
        }
        for (from, to) in own_sends.iter().zip(&own_receives) {
            commands.stream.copy(from.address, to.address, size_bytes).map_err(on_device)?;
        }
        if let Some(communicator) = communicator.filter(|_| !(sends.is_empty() && receives.is_empty())) {
            commands.stream.exchange(name, exchange.identity(input_bytes), communicator, &sends, &receives)?;
        }
    }
    Ok(())
}

/// Implements [`Stream::exchange`] through host memory, for a device that has no transport of its own.
///
/// # Safety
/// As for that method.
pub(crate) unsafe fn through_host(
    stream: &mut (impl Stream + ?Sized),
    name: &str,
    identity: u64,
    communicator: &dyn Communicator,
    [sends, receives]: [&[Message]; 2],
) -> Result<(), ExecuteError> {
    let staged = |messages: &[Message]| {
        let buffer = |message: &Message| Buffer::zeroed(ArrayShape::new(ElementType::U8, &[message.size_bytes]));
        messages.iter().map(buffer).collect::<Result<Vec<_>, _>>()
    };
    let (mut outgoing, mut incoming) = (staged(sends)?, staged(receives)?);
    for (message, buffer) in sends.iter().zip(&mut outgoing) {
        // SAFETY: the caller vouches for the range.
        unsafe { stream.download(message.address, buffer.as_bytes_mut()) }.map_err(|error| error.at(name))?;
    }
    let from: Vec<_> = sends.iter().zip(&outgoing).map(|(message, buffer)| (message.peer, buffer.as_bytes())).collect();
    let to = receives.iter().zip(&mut incoming).map(|(message, buffer)| (message.peer, buffer.as_bytes_mut()));
    // As in NCCL, every exchange is just messages between pairs of devices.
    communicator.exchange(name, Some(identity), &from, &mut to.collect::<Vec<_>>())?;
    for (message, buffer) in receives.iter().zip(&incoming) {
        // SAFETY: the caller vouches for the range.
        unsafe { stream.upload(buffer.as_bytes(), message.address) }.map_err(|error| error.at(name))?;
    }
    Ok(())
}
