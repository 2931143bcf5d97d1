//! `shardkeep submit`: sends a job and the working folder to a cluster, and follows the job.
//!
//! ```text
//! folder ──▶ tar.gz ──▶ Secrets that the job owns ──▶ each pod's launcher unpacks them
//! ```

mod credentials;
mod git;
mod manifest;
mod project;
mod writes;

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use manifest::{FOLDER, Parcel};
use project::{Project, inside, size_of_file};
use serde_json::{Value, json};
use shardkeep_crds::{Container, TrainingJob, UNNAMED, literal};

use crate::cluster::{self, ClusterArgs, Kubectl};
use crate::console::{OutputArgs, Stream};
use crate::job::JobArgs;
use crate::launch::command;
use crate::{Error, Result, cannot, say};

/// Leaves room in a job's name for what tells it from others.
const MAX_STEM_BYTES: usize = 40;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: JobArgs,
    /// The trainer's image, in place of the template's. It needs Python and PyTorch
    #[arg(long)]
    image: Option<String>,
    /// The job's name [default: the manifest's, else the folder's with a random ending]
    #[arg(long)]
    name: Option<String>,
    /// Put the working folder on this PersistentVolumeClaim, so that the job can write to it
    #[arg(long, value_name = "CLAIM")]
    volume: Option<String>,
    /// Send this file or folder, though it is ignored or looks like credentials
    #[arg(long, value_name = "PATH")]
    include: Vec<PathBuf>,
    /// Exit once the job is submitted
    #[arg(short, long, conflicts_with = "rank")]
    detach: bool,
    /// Print the manifest, list the files on stderr, and send nothing
    #[arg(long, conflicts_with_all = ["detach", "rank"])]
    dry_run: bool,
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    output: OutputArgs,
    /// The trainer's command, in place of the template's
    #[arg(last = true)]
    command: Vec<String>,
}

pub fn main(args: &Args) -> Result<u8> {
    let root = env::current_dir().map_err(cannot("find the working folder"))?;
    let id = getrandom::u32().map_err(|error| cannot("make a name")(io::Error::other(error.to_string())))?;
    let id = format!("{:06x}", id >> 8);
    let mut job = job(args, &root, &id)?;
    let project = Project::pack(&args.include)?;
    check_files(&job.spec.trainer().cloned().unwrap_or_default(), &project, &root, args.volume.is_some())?;

    let name = job.metadata.name.clone().unwrap_or_default();
    let parcel = Parcel { job_name: &name, id: &id, packed: &project.packed, claim: args.volume.as_deref() };
    parcel.attach(&mut job).map_err(Error::Input)?;
    // The name and the command have changed since the job was checked.
    let manifest = json!(job).to_string();
    shardkeep_crds::load(Some(manifest.as_bytes()), &[]).map_err(Error::input)?;
    describe(&project, args.dry_run);
    if args.dry_run {
        let yaml = serde_saphyr::to_string(&job).map_err(Error::input)?;
        Stream::Out.write(yaml.as_bytes());
        return Ok(0);
    }

    let mut kubectl = Kubectl::new(&args.cluster)?;
    let created = create(&mut kubectl, &manifest, &parcel)?;
    let namespace = created["metadata"]["namespace"].as_str().unwrap_or_default();
    say(format_args!("submitted the job {name} to the namespace {namespace}"));
    if !can_keep_results(&job) {
        say(
            "the job has no volume and no checkpoint, so it can save only to a bucket; --volume keeps its files",
        );
    }
    if args.detach {
        Stream::Out.write(format!("{name}\n").as_bytes());
        return Ok(0);
    }
    cluster::show(&kubectl, &name, &args.output, true)
}

/// The job as the arguments give it, without the project.
fn job(args: &Args, root: &Path, id: &str) -> Result<TrainingJob> {
    let mut job = args.job.load_for_cluster()?;
    let settings = job.spec.settings().map_err(Error::input)?;
    args.output.check(settings.world_size() as usize)?;
    let given = args.name.clone().or(job.metadata.name.take().filter(|name| name != UNNAMED));
    job.metadata.name = Some(given.unwrap_or_else(|| format!("{}-{id}", stem(root))));
    job.metadata.namespace = args.cluster.namespace.clone().or(job.metadata.namespace.take());
    // The manifest may come from `kubectl get`.
    (job.status, job.metadata.uid, job.metadata.resource_version) = (None, None, None);

    let pod = &mut job.spec.template.get_or_insert_default().spec;
    if pod.containers.is_empty() {
        pod.containers.push(Container { name: "trainer".into(), ..Container::default() });
    }
    let index = pod.trainer_index();
    let trainer = &mut pod.containers[index];
    if !args.command.is_empty() {
        trainer.command = args.command.iter().map(|word| literal(word)).collect();
        (trainer.args, trainer.working_dir) = (Vec::new(), None);
    }
    if trainer.command.iter().all(String::is_empty) {
        let advice = "give a command after --, as in `shardkeep submit --image IMAGE -- python train.py`, or a job with -f";
        return Err(Error::Input(format!("there is nothing to run: {advice}")));
    }
    trainer.rest.extend(args.image.iter().map(|image| ("image".into(), json!(image))));
    if trainer.rest.get("image").is_none_or(|image| image == "") {
        return Err(Error::Input(
            "the job has no image: give --image one that has Python and PyTorch".into(),
        ));
    }
    let words = Vec::from_iter(trainer.command.iter().chain(&trainer.args).map(Into::into));
    command::check(&words, &job.spec, &settings)?;
    let mut uris = job.spec.checkpoint.iter().map(|checkpoint| &checkpoint.uri);
    if let Some(uri) = uris.find(|uri| !uri.contains("://") && !uri.starts_with('/')) {
        return Err(Error::Input(format!(
            "on a cluster, checkpoint.uri cannot be the relative folder {uri}: give a bucket, or use --volume CLAIM \
             with --set checkpoint.uri={FOLDER}/checkpoints/NAME"
        )));
    }
    Ok(job)
}

/// Whether the job has a checkpoint, or a volume that can be written to and outlives its pods.
fn can_keep_results(job: &TrainingJob) -> bool {
    const FLEETING: [&str; 6] = ["configMap", "downwardAPI", "emptyDir", "ephemeral", "projected", "secret"];
    let template = json!(job.spec.template);
    let mut volumes = template["spec"]["volumes"].as_array().into_iter().flatten();
    job.spec.checkpoint.is_some() || volumes.any(|volume| FLEETING.iter().all(|kind| volume[kind].is_null()))
}

/// The file that a plain `python train.py` or `torchrun train.py` runs.
fn script<'a>(words: &[&'a str]) -> Option<&'a Path> {
    let program = Path::new(words.first()?).file_name()?.to_str()?;
    let is_python = ["python", "torchrun", "accelerate"].iter().any(|name| program.starts_with(name));
    let mut start = words.iter().copied().take_while(|word| !["-c", "-m", "--module"].contains(word));
    start
        .find(|word| word.ends_with(".py"))
        .filter(|word| is_python && !word.contains(['$', '=']))
        .map(Path::new)
}

/// The start of a job's name, from its folder's.
fn stem(folder: &Path) -> String {
    let name = folder.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut stem = Vec::from_iter(words).join("-");
    if !stem.starts_with(|c: char| c.is_ascii_alphabetic()) {
        stem.insert_str(0, "job-");
    }
    stem.truncate(MAX_STEM_BYTES);
    stem.trim_end_matches('-').to_owned()
}

/// Refuses a command that names a file which is not sent, or that plainly saves where nothing would keep it.
fn check_files(trainer: &Container, project: &Project, root: &Path, has_volume: bool) -> Result<()> {
    let words = Vec::from_iter(trainer.command.iter().chain(&trainer.args).map(String::as_str));
    // An absolute workingDir is the image's.
    let Some(folder) = inside(Path::new(""), Path::new(trainer.working_dir.as_deref().unwrap_or_default()))
    else {
        return Ok(());
    };
    if let Some(script) = script(&words) {
        if script.is_relative() && !root.join(&folder).join(script).exists() {
            return Err(Error::Input(format!("the working folder has no {}", folder.join(script).display())));
        }
        let is_local = script.is_absolute() && !script.starts_with(FOLDER);
        let sent =
            inside(&root.join(&folder), script).filter(|path| project.files.contains_key(&folder.join(path)));
        if let Some(path) = sent.filter(|_| is_local) {
            return Err(Error::Input(format!(
                "{} is a path on this machine, and pods have the folder elsewhere: write {}",
                script.display(),
                path.display()
            )));
        }
    }
    let mut saves = writes::flag(&words.join(" ")).map(|flag| format!("the command has {flag}"));
    for value in words.iter().map(|word| Path::new(word.rsplit_once('=').map_or(*word, |(_, value)| value))) {
        let named = inside(root, &folder.join(value)).filter(|path| value.is_relative() && path.is_file());
        let Some(path) = named else { continue };
        if !project.files.contains_key(&path) {
            return Err(Error::Input(format!(
                "the command names {0}, which is not sent, because it is ignored, is part of a virtual environment \
                 or looks like credentials; name what the image has, or add --include {0}",
                path.display()
            )));
        }
        if path.extension().is_some_and(|extension| extension == "py") {
            let script = fs::read_to_string(&path).unwrap_or_default();
            let call = writes::call(&script)
                .map(|(number, line)| format!("line {number} of {} is `{line}`", path.display()));
            saves = saves.or(call);
        }
    }
    match saves.filter(|_| !has_volume) {
        Some(saves) => Err(Error::Input(format!(
            "{saves}, but files in the working folder would vanish with the pod. Keep them with --volume CLAIM, or \
             save to a volume of the template or to a bucket"
        ))),
        None => Ok(()),
    }
}

fn describe(project: &Project, lists_files: bool) {
    let list =
        |paths: &[PathBuf]| Vec::from_iter(paths.iter().map(|path| path.display().to_string())).join(", ");
    let files = Vec::from_iter(project.files.keys().filter(|path| !path.is_dir()));
    let names: String =
        files.iter().filter(|_| lists_files).map(|path| format!("\n  {}", path.display())).collect();
    let (count, size) = (files.len(), size_of_file(project.packed.len() as u64));
    say(format_args!(
        "the project is {count} file{}, {size} compressed{names}",
        if count == 1 { "" } else { "s" }
    ));
    if !project.credentials.is_empty() {
        say(format_args!(
            "left out what looks like credentials, unless you --include it: {}",
            list(&project.credentials)
        ));
    }
    if !project.loose_links.is_empty() {
        say(format_args!("these links are sent without what they lead to: {}", list(&project.loose_links)));
    }
}

/// The job comes first, so that its Secrets have an owner from the start. Its pods wait for them.
fn create(kubectl: &mut Kubectl, manifest: &str, parcel: &Parcel<'_>) -> Result<Value> {
    const CREATE: [&str; 2] = ["create", "--filename=-"];
    let name = parcel.job_name;
    let created =
        kubectl.run(&[&CREATE[..], &["--output=json"]].concat(), manifest.as_bytes()).map_err(|why| {
            let fix = match () {
                _ if why.contains("AlreadyExists") => {
                    format!("; give another --name, or run `kubectl delete trainingjob {name}`")
                }
                _ if why.contains("no matches for kind") => {
                    "; the cluster needs shardkeep's operator".to_owned()
                }
                _ if kubectl.is_stopping() => {
                    format!("; if the job exists all the same, it cannot start: delete {name}")
                }
                _ => String::new(),
            };
            Error::Cluster(format!("cannot create the job: {why}{fix}"))
        })?;
    let created: Value = serde_json::from_slice(&created).map_err(cannot("read kubectl's answer"))?;
    kubectl.namespace = created["metadata"]["namespace"].as_str().map(Into::into);
    if let Err(why) = kubectl.run(&CREATE, parcel.secrets(&created).to_string().as_bytes()) {
        kubectl.take_stop();
        let undone = match kubectl.run(&["delete", "trainingjob", name, "--wait=false"], &[]) {
            Ok(_) => "The job has been deleted".to_owned(),
            Err(_) => format!("The job cannot start: run `kubectl delete trainingjob {name}`"),
        };
        return Err(Error::Cluster(format!("cannot send the project: {why}. {undone}")));
    }
    Ok(created)
}

#[cfg(test)]
mod tests {
    use super::stem;

    #[test]
    fn any_folder_gives_a_valid_name() {
        let long = format!("/{}_b", "a".repeat(39));
        let stems = ["/a/My Café_2", "/2026", "/模型", "/", &long].map(|folder| stem(folder.as_ref()));
        assert_eq!(stems, ["my-caf-2", "job-2026", "job", "job", &long[1..40]]);
    }
}
