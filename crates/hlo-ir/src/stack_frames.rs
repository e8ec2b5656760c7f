//! The tables in which XLA keeps source locations, and which an instruction's `stack_frame_id` refers to.

use crate::{Module, edit_custom_calls};

/// Every reference is a position counted from one, and zero is none.
#[derive(Default)]
pub(crate) struct StackFrames {
    pub(crate) file_names: Vec<String>,
    /// Each is a file and a line.
    pub(crate) locations: Vec<(u32, u32)>,
    /// The location of each frame.
    pub(crate) frames: Vec<u32>,
}

impl StackFrames {
    fn source_of(&self, frame: u32) -> Option<(&str, u32)> {
        let position = |id: u32| (id as usize).checked_sub(1);
        let &(file, line) = self.locations.get(position(*self.frames.get(position(frame)?)?)?)?;
        Some((self.file_names.get(position(file)?)?, line))
    }

    /// Gives custom calls their source lines. They are the instructions that can fail at run time, and a copy of a
    /// file's name in every other instruction would slow the reading of large dumps.
    pub(crate) fn locate_custom_calls(&self, module: Module) -> Module {
        if self.frames.is_empty() {
            return module;
        }
        edit_custom_calls(module, |_, _, metadata| {
            if let Some((file, line)) =
                self.source_of(metadata.stack_frame_id).filter(|_| metadata.source_file.is_empty())
            {
                (metadata.source_file, metadata.source_line) = (file.to_owned(), line);
            }
        })
    }
}
