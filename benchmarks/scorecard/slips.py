"""Slips outside a fit, along the path of fastai's course.

Each has the code that fails, what the explanation must say, and the same code once its fix has been followed.
"""

from typing import NamedTuple


class Slip(NamedTuple):
    wrong: str  # Code that raises. It runs among the names of `course.py`.
    cause: str  # A pattern for the finding, from its code to its last note
    advice: str  # A pattern for the fix
    edit: tuple[str, str] | str = ""  # The text to replace in `wrong`, or new code; by default the fix is pasted
    then: str = ""  # What must run after a pasted fix

    def followed(self, fix: str) -> str:
        "The code of a user who does as `fix` says."
        if isinstance(self.edit, tuple):
            assert self.edit[0] in self.wrong, self.edit
            return self.wrong.replace(*self.edit)
        return self.edit or f"{fix}\n{self.then}"


FOLDER, FRAME, TABLE = "ImageDataLoaders.from_folder", "ImageDataLoaders.from_df", "TabularDataLoaders.from_df"
NAMES, PATHS = "ImageDataLoaders.from_name_func", "ImageDataLoaders.from_path_func"
BLOCK = "DataBlock((ImageBlock, CategoryBlock)"
INTERPRET = "ClassificationInterpretation.from_learner"

LOADERS = {
    "a misspelt folder": Slip(
        f"{FOLDER}('digit', valid_pct=0.2)", "empty-loader.*digit is not a folder", "'digits'", ("digit", "digits")
    ),
    "no train and valid folders": Slip(
        f"{FOLDER}('digits')", "empty-loader.*digits/train", "valid_pct=0.2", ("')", "', valid_pct=0.2)")
    ),
    "train and valid folders under other names": Slip(
        f"{FOLDER}('split')",
        "holds testing, training",
        "train= and valid=",
        ("')", "', train='training', valid='testing')"),
    ),
    "a folder with no images": Slip(
        f"{FOLDER}('reviews', valid_pct=0.2)", "No items.*reviews holds", "folder that has", ("reviews", "digits")
    ),
    "an archive that was not unpacked": Slip(
        f"{FOLDER}('digits.zip', valid_pct=0.2)", "digits.zip is not a folder", "Unpack", (".zip", "")
    ),
    "an empty list of files": Slip(
        f"{PATHS}('.', get_image_files('digts'), parent_label)", "No items", "wrong path", ("digts", "digits")
    ),
    "a splitter that leaves no training items": Slip(
        f"{BLOCK}, get_y=parent_label, splitter=GrandparentSplitter()).dataloaders(files)",
        "splitter put none",
        "RandomSplitter",
        ("GrandparentSplitter()", "RandomSplitter(valid_pct=0.2)"),
    ),
    "fewer items than a batch": Slip(
        f"{FOLDER}('digits', valid_pct=0.2).show_batch()", "empty-loader.*bs=64", "below 34", ("0.2", "0.2, bs=8")
    ),
    "a DataBlock without get_items": Slip(
        f"{BLOCK}, get_y=parent_label).dataloaders(Path('digits'))",
        "no get_items",
        "get_items=get_image_files",
        ("get_y", "get_items=get_image_files, get_y"),
    ),
    "get_items is called": Slip(
        f"{BLOCK}, get_items=get_image_files('digits'), get_y=parent_label).dataloaders('digits')",
        "get_items must be a function",
        "get_items=get_image_files",
        ("files('digits')", "files"),
    ),
    "a splitter is not called": Slip(
        f"{BLOCK}, get_y=parent_label, splitter=RandomSplitter).dataloaders(files)",
        "split is a function",
        r"RandomSplitter\(\)",
        ("Splitter", "Splitter()"),
    ),
    "a folder as the list of files": Slip(
        f"{NAMES}('.', Path('digits'), lambda name: name[0])",
        "fnames must be a list",
        "get_image_files",
        ("Path(", "get_image_files("),
    ),
    "a label function for names gets a Path": Slip(
        f"{BLOCK}, get_y=lambda x: x[0].isupper()).dataloaders(files)",
        "function.*failed on item digits",
        "x.name",
        ("x[0]", "x.name[0]"),
    ),
    "a label function for paths gets a name": Slip(
        f"{NAMES}('.', files, lambda x: x.parent.name)",
        "function.*failed on item digits",
        "from_path_func",
        ("name_func", "path_func"),
    ),
    "a label function that fails for one file": Slip(
        f"{PATHS}('.', files, lambda x: {{f: 'a' for f in files[1:]}}[x], valid_pct=0)",
        "failed on item digits/one/one_1.png",
        "leave the item out",
        ("'.', files", "'.', files[1:]"),
    ),
    "a label function that returns None": Slip(
        f"{NAMES}('.', files, lambda x: 'one' if 'one' in x else None)",
        "label.*is None",
        "every item",
        ("None", "'other'"),
    ),
    "a pattern that does not match": Slip(
        r"ImageDataLoaders.from_name_re('.', files, r'(.+)_\d+.jpg$')",
        r"finds no label in '\w+.png",
        "matches",
        ("jpg", "png"),
    ),
    "a misspelt label column": Slip(
        f"{FRAME}(labels, 'digits', label_col='labels')", "called 'labels'", "'label' in place", ("'labels'", "'label'")
    ),
    "a column for the split that is not there": Slip(
        f"{FRAME}(labels, 'digits', valid_col='valid')",
        "called 'valid'",
        "'is_valid' in place",
        ("'valid'", "'is_valid'"),
    ),
    "file names without their folder": Slip(
        f"{FRAME}(labels)", "no file.*png", "folder=", ("labels", "labels, folder='digits'")
    ),
    "file names without their ending": Slip(
        f"{FRAME}(labels.assign(file=labels.file.str[:-4]), path='digits')",
        "no file.*there is digits.*png",
        "suff=",
        ("path=", "suff='.png', path="),
    ),
    "the path before the table": Slip(
        f"{FRAME}('digits', labels)", "DataFrame first", "table first", ("'digits', labels", "labels, path='digits'")
    ),
    "a table of files without get_x": Slip(
        f"{BLOCK}, get_y=ColReader('label')).dataloaders(labels)",
        "whole row",
        "get_x=ColReader",
        ("get_y", "get_x=ColReader('file', pref='digits/'), get_y"),
    ),
    "lists of labels for CategoryBlock": Slip(
        f"{BLOCK}, get_y=lambda x: [x.parent.name]).dataloaders(files)",
        "list of labels",
        "MultiCategoryBlock",
        ("Category", "MultiCategory"),
    ),
    "labels of two types": Slip(
        f"{FRAME}(labels.assign(label=[1, 'b'] * 21), 'digits')",
        "different types",
        r"astype\(str\)",
        ("21)", "21).astype(str)"),
    ),
    "text for RegressionBlock": Slip(
        "DataBlock((ImageBlock, RegressionBlock), get_y=lambda x: x.stem[-1]).dataloaders(files)",
        "needs a number",
        "float",
        ("x.stem[-1]", "float(x.stem[-1])"),
    ),
    "a vocabulary that lacks the labels": Slip(
        f"{FOLDER}('digits', valid_pct=0.2, vocab=['One', 'Two', 'Zero'])",
        "not one of the classes",
        "leave it out",
        (", vocab=['One', 'Two', 'Zero']", ""),
    ),
    "images of several sizes": Slip(
        f"{FOLDER}('sizes', valid_pct=0.2, bs=8).show_batch()",
        "bad-item.*size",
        r"item_tfms=Resize\(\d+",
        ("bs=8", "bs=8, item_tfms=Resize(16)"),
    ),
    "a download that is no image": Slip(
        f"{PATHS}('.', files[:7] + [Path('page.jpg')], lambda x: 'a', valid_pct=0, bs=8, seed=1).show_batch()",
        "bad-item.*page.jpg",
        "leave it out",
        ("[:7] + [Path('page.jpg')]", ""),
    ),
    "a misspelt continuous column": Slip(
        f"{TABLE}(wine, procs=Normalize, cont_names=['Ash'], y_names='kind')",
        "called 'Ash'",
        "'ash' in place",
        ("Ash", "ash"),
    ),
    "a misspelt target column": Slip(
        f"{TABLE}(wine, cont_names=['ash'], y_names='kinds')", "called 'kinds'", "'kind' in place", ("kinds", "kind")
    ),
    "text among the continuous columns": Slip(
        f"{TABLE}(wine, procs=[Categorify, Normalize], cont_names=['ash', 'colour'], y_names='kind')",
        "'colour' holds",
        "to cat_names",
        (", 'colour']", "], cat_names=['colour']"),
    ),
    "a question mark for a missing number": Slip(
        f"{TABLE}(wine.assign(ash=['?', *wine.ash[1:]]), procs=[FillMissing, Normalize], cont_names=['ash'], y_names='kind', valid_idx=[5])",
        r"'ash' holds '\?'",
        "pd.to_numeric",
        ("['?', *wine.ash[1:]]", "pd.to_numeric(['?', *wine.ash[1:]], errors='coerce')"),
    ),
    "categories without Categorify": Slip(
        f"{TABLE}(wine, procs=[Normalize], cat_names=['colour'], cont_names=['ash'], y_names='kind')",
        "'colour' holds",
        "Add Categorify",
        ("[Normalize]", "[Categorify, Normalize]"),
    ),
    "columns in reverse order": Slip(
        f"{TABLE}(wine, cont_names=['hue', 'ash'], y_names='kind')",
        "reverse",
        "order of the table",
        ("'hue', 'ash'", "'ash', 'hue'"),
    ),
    "a splitter as a table's splits": Slip(
        "TabularPandas(wine, cont_names=['ash'], y_names='kind', splits=RandomSplitter())",
        "split is a function",
        r"RandomSplitter\(\)\(df\)",
        ("Splitter()", "Splitter()(wine)"),
    ),
    "a table for from_csv": Slip("CollabDataLoaders.from_csv(ratings)", "name of a file", "from_df", ("csv", "df")),
    "an item column that is not there": Slip(
        "CollabDataLoaders.from_df(ratings, item_name='name')",
        "called 'name'.*'title'",
        "one of those",
        ("'name'", "'title'"),
    ),
    "the titles in the place of the ratings": Slip(
        "CollabDataLoaders.from_df(ratings[['user', 'rating', 'title']])",
        "'title' holds",
        "is the target",
        ("]])", "]], item_name='title', rating_name='rating')"),
    ),
    "a language model's words as vocab": Slip(
        "TextDataLoaders.from_folder('reviews', valid_pct=0.2, vocab=words().vocab, **TOK)",
        "list of classes",
        "text_vocab=",
        (" vocab", " text_vocab"),
    ),
    "a missing text": Slip(
        "TextDataLoaders.from_df(reviews.assign(review=[None, *reviews.review[1:]]), **TOK)",
        "is missing",
        "dropna",
        ("]])", "]]).dropna(subset=['review'])"),
    ),
    "a column's name as get_x": Slip(
        f"{BLOCK}, get_x='file', get_y=ColReader(1)).dataloaders(labels)",
        "must be functions",
        "ColReader",
        ("'file'", "ColReader('file', pref='digits/')"),
    ),
    "get_items for a list of files": Slip(
        f"{BLOCK}, get_items=get_image_files, get_y=parent_label).dataloaders(files)",
        "already",
        "Leave get_items out",
        ("get_items=get_image_files, ", ""),
    ),
    "a table with no label column": Slip(
        f"{FRAME}(labels[['file']], 'digits')", "no column number 1", "merged", ("]]", "]].merge(labels)")
    ),
    "the label before the file": Slip(
        f"{FRAME}(labels[['label', 'file']], 'digits')",
        "is a folder",
        "fn_col=",
        ("'digits'", "'digits', fn_col='file', label_col='label'"),
    ),
    "a row without tags": Slip(
        f"{FRAME}(labels.assign(label=[np.nan] + ['a b'] * 41), 'digits', label_delim=' ', valid_pct=0)",
        "no labels in column",
        "fillna",
        ("41)", "41).fillna('')"),
    ),
    "a misspelt column in get_x": Slip(
        f"{BLOCK}, get_x=lambda r: 'digits/' + r.fname, get_y=ColReader(1)).dataloaders(labels)",
        "failed on item.*fname",
        "has 'file'",
        ("fname", "file"),
    ),
    "a DataBlock without blocks": Slip(
        "DataBlock(get_y=parent_label).dataloaders(files)",
        "not been turned",
        "blocks=",
        ("get_y", "blocks=(ImageBlock, CategoryBlock), get_y"),
    ),
    "show_batch on a DataBlock": Slip(
        f"{BLOCK}, get_y=parent_label).show_batch()",
        "only a plan",
        "dataloaders",
        (".show", ".dataloaders(files, bs=8).show"),
    ),
    "aug_transforms among the item_tfms": Slip(
        "images(item_tfms=aug_transforms()).show_batch()", "among the item_tfms", "batch_tfms", ("item", "batch")
    ),
    "arrays as a table's splits": Slip(
        "TabularPandas(wine, cont_names=['ash'], splits=(np.arange(99), np.arange(99, 178)))",
        "NumPy arrays",
        "list",
        ("np.arange(99), np.arange(99, 178)", "list(range(99)), list(range(99, 178))"),
    ),
    "a classifier's vocab as the words": Slip(
        "TextDataLoaders.from_df(reviews, text_vocab=texts().vocab, **TOK)",
        "one list of words",
        r"vocab\[0\]",
        (".vocab", ".vocab[0]"),
    ),
    "the text's column after tokenising": Slip(
        "DataBlock(TextBlock.from_df('review', is_lm=True, tok=BaseTokenizer()), get_x=ColReader('review')).dataloaders(reviews, bs=2)",
        "called 'review'",
        r"ColReader\('text'\)",
        ("Reader('review", "Reader('text"),
    ),
}

LEARNERS = {
    "no loss to infer": Slip(
        "Learner(pytorch(), nn.Linear(13, 3))",
        "takes the loss from",
        "CrossEntropyLossFlat",
        ("3))", "3), loss_func=CrossEntropyLossFlat())"),
    ),
    "masks without codes": Slip(
        "unet_learner(masks(), resnet18, pretrained=False)",
        "how many outputs",
        "codes=",
        ("masks()", "masks(codes=['paper', 'ink'])"),
    ),
    "a table without a target": Slip(
        f"tabular_learner({TABLE}(wine, cont_names=['ash']))",
        "how many outputs",
        "y_names=",
        ("']", "'], y_names='kind'"),
    ),
    "a DataBlock as the loaders": Slip(
        f"Learner({BLOCK}, get_y=parent_label), network())",
        "got a DataBlock",
        "dataloaders",
        ("label)", "label).dataloaders(files)"),
    ),
    "a TabularPandas as the loaders": Slip(
        "tabular_learner(TabularPandas(wine, cont_names=['ash'], y_names='kind')).fit(1)",
        "got a TabularPandas",
        "dataloaders",
        ("'kind')", "'kind').dataloaders()"),
    ),
    "one loader as the loaders": Slip(
        "Learner(pytorch().train, nn.Linear(13, 3))",
        "got a DataLoader",
        r"DataLoaders\(train_dl, valid_dl\)",
        "Learner(DataLoaders(*pytorch().loaders), nn.Linear(13, 3), loss_func=CrossEntropyLossFlat())",
    ),
    "a network that is built already": Slip(
        "vision_learner(images(), resnet18(), pretrained=False)", "built already", "without parentheses", ("18()", "18")
    ),
    "a network without pooling": Slip(
        "vision_learner(images(), lambda **_: network(), pretrained=False)",
        "no pooling",
        r"Learner\(dls, model\)",
        "Learner(images(), network()).fit(1)",
    ),
    "a network that is cut to nothing": Slip(
        "vision_learner(images(), lambda **_: nn.Sequential(simple_cnn()), pretrained=False)",
        "left nothing",
        r"Learner\(dls, model\)",
        "Learner(images(), simple_cnn()).fit(1)",
    ),
    "a name in quotes for unet_learner": Slip(
        "unet_learner(masks(codes=['paper', 'ink']), 'resnet18', pretrained=False)",
        "in quotes",
        "without quotes",
        ("'resnet18'", "resnet18"),
    ),
    "a function of one's own as the architecture": Slip(
        "vision_learner(images(), network)",
        "pretrained=",
        r"Learner\(dls, model\)",
        "Learner(images(), network()).fit(1)",
    ),
    "a misspelt network of timm's": Slip(
        "vision_learner(images(), 'resnet_18', pretrained=False)", "no network called", "list_models", ("_18", "18")
    ),
    "a language model's loaders for a classifier": Slip(
        "classifier(words())", "a language model's", "text_vocab=", ("words()", "texts(text_vocab=words().vocab)")
    ),
    "a classifier's loaders for a language model": Slip(
        "language_model(texts).fit(1)", "a classifier's", "is_lm=True", ("texts", "words")
    ),
    "a metric in the place of the loss": Slip(
        "Learner(images(), network(), accuracy).fit(1)",
        "no-gradient",
        "metrics=accuracy",
        ("accuracy", "metrics=accuracy"),
    ),
    "a function as the model": Slip(
        "Learner(images(), network).fit(1)", "network itself", r"network\(", ("network", "network()")
    ),
    "a method of fastai's first version": Slip("vision().data", "no 'data'", "learn.dls", ("data", "dls")),
}

RESULTS = {
    "Interpretation without the data": Slip(
        f"{INTERPRET}(exported()).confusion_matrix()",
        "empty-loader.*load_learner",
        "learn.dls = dls",
        f"learn = exported(); learn.dls = images(); {INTERPRET}(learn).confusion_matrix()",
    ),
    "Interpretation without a validation set": Slip(
        f"{INTERPRET}(vision(valid_pct=0)).confusion_matrix()", "empty-loader.*split", "valid_pct=0.2", ("=0", "=0.2")
    ),
    "Interpretation is called": Slip(
        "learn = vision(); ClassificationInterpretation(learn)", "not by calling", "from_learner"
    ),
    "Interpretation without labels": Slip(
        f"learn = vision(); {INTERPRET}(learn, dl=learn.dls.test_dl(files)).confusion_matrix()",
        "no-labels",
        "with_labels=True",
        ("(files)", "(files, with_labels=True)"),
    ),
    "a regression's confusion matrix": Slip(
        f"{INTERPRET}(collab())", "names of the classes", " Interpretation.from_learner", ("Classification", "")
    ),
    "more top losses than items": Slip(
        f"{INTERPRET}(vision()).plot_top_losses(20)", "only 8 items", "8 or fewer", ("20", "8")
    ),
    "show_results without the data": Slip(
        "exported().show_results()",
        "empty-loader.*load_learner",
        "with_labels=True",
        "learn = exported(); learn.show_results(dl=learn.dls.test_dl(files, with_labels=True))",
    ),
    "lr_find without the data": Slip(
        "exported().lr_find()",
        "empty-loader.*load_learner",
        "learn.dls = dls",
        "learn = exported(); learn.dls = images(); learn.lr_find(num_it=30, suggest_funcs=None)",
    ),
    "a confusion matrix under PyTorch's loss": Slip(
        f"learn = Learner(images(), network(), nn.CrossEntropyLoss()); {INTERPRET}(learn).confusion_matrix()",
        "one class",
        "CrossEntropyLossFlat",
        then=f"{INTERPRET}(learn).confusion_matrix()",
    ),
    "Interpretation under a loss of one's own": Slip(
        f"{INTERPRET}(Learner(images(), network(), lambda p, y: F.cross_entropy(p, y)))",
        "reduction='none'",
        "an argument reduction",
        ("y: F.cross_entropy(p, y", "y, reduction='mean': F.cross_entropy(p, y, reduction=reduction"),
    ),
    "a plot before any fit": Slip(
        "learn = vision(); learn.recorder.plot_loss()", "nothing to plot", "after a fit", ("; ", "; learn.fit(2); ")
    ),
    "get_preds on PyTorch's loaders": Slip(
        "learn = Learner(pytorch(), nn.Linear(13, 3), CrossEntropyLossFlat()); learn.get_preds()",
        "has PyTorch's",
        "dl=loader",
        ("preds(", "preds(dl=learn.dls.valid"),
    ),
    "a loader as ds_idx": Slip(
        "learn = vision(); learn.get_preds(learn.dls.test_dl(files))", "place of ds_idx", "dl=", ("preds(", "preds(dl=")
    ),
    "DataLoaders for get_preds": Slip(
        "vision().get_preds(dl=images())", "whole DataLoaders", "dls.valid", ("images()", "images().valid")
    ),
    "a table for get_preds": Slip("learn, items = tabular(), wine; learn.get_preds(dl=items)", "a table", "test_dl"),
    "files for get_preds": Slip("learn, items = vision(), files; learn.get_preds(dl=items)", "cannot take", "test_dl"),
    "a folder for test_dl": Slip(
        "images().test_dl(Path('digits'))", "list of items", "get_image_files", ("Path", "get_image_files")
    ),
    "no files for test_dl": Slip(
        "images().test_dl(get_image_files('test'))", "no items", "wrong path", ("'test'", "'digits'")
    ),
}

FILES = {
    "weights for load_learner": Slip(
        "load_learner(vision().save('stage1'))", "only a model's weights", "learn.load", "vision().load('stage1')"
    ),
    "an export for learn.load": Slip(
        "vision().export(); vision().load('export.pkl')", "there is export.pkl", "load_learner"
    ),
    "an export that is named as weights": Slip(
        "Path('models').mkdir(exist_ok=True); vision().export('models/best.pth'); vision().load('best')",
        "from learn.export",
        "load_learner",
    ),
    "the ending twice": Slip(
        "vision().save('stage1'); vision().load('stage1.pth')", "no file.*pth.pth", "Pass '.*stage1'", ("1.pth", "1")
    ),
    "an export in the data's folder": Slip(
        "learn = vision(); learn.path = Path('sizes'); learn.export('pets.pkl'); load_learner('pets.pkl')",
        "no file pets.pkl",
        "'sizes/pets.pkl'",
        "load_learner('sizes/pets.pkl')",
    ),
    "a folder for load_learner": Slip(
        "vision().export(); load_learner('.', 'export.pkl')",
        "is a folder",
        "one argument",
        "load_learner(Path('.') / 'export.pkl')",
    ),
    "an export that needs the user's module": Slip(
        "export_with_module(); load_learner('export.pkl')",
        "export-needs-code.*my_labels",
        "my_labels.py beside",
        "Path('my_labels.txt').rename('my_labels.py'); importlib.invalidate_caches(); load_learner('export.pkl')",
    ),
    "an export that needs a notebook's function": Slip(
        "export_with_function(); load_learner('export.pkl')",
        "export-needs-code.*is_one",
        "Define",
        "sys.modules['__main__'].is_one = lambda name: 'one' in name; load_learner('export.pkl')",
    ),
    "an export with an open file": Slip(
        "learn = vision().add_cb(CSVLogger()); dls = learn.dls; learn.fit(1); learn.export()",
        "export-failed.*csv_logger",
        "remove_cb",
        then="learn.dls = dls; learn.export()",
    ),
    "a Git LFS pointer": Slip(
        "Path('export.pkl').write_text('version 1'); load_learner('export.pkl')",
        "not a whole file",
        "git lfs pull",
        "exported()",
    ),
    "half an export": Slip(
        "exported(); os.truncate('export.pkl', 5000); load_learner('export.pkl')",
        "not a whole file",
        "again",
        "exported()",
    ),
    "an export into a folder that is not there": Slip(
        "learn = vision(); learn.export('out/export.pkl')",
        "out is read-only or does not exist",
        "mkdir",
        then="vision().export('out/export.pkl')",
    ),
    "weights for another number of classes": Slip(
        "Learner(images(), simple_cnn(5)).save('five'); learn = Learner(images(), simple_cnn()); learn.load('five')",
        "load-mismatch.*do not fit",
        "load_state_dict",
        then="learn.fit(1)",
    ),
    "an encoder with other words": Slip(
        "language_model().save_encoder('words'); classifier(texts(slice(12))).load_encoder('words')",
        "load-mismatch.*encoder.weight",
        "text_vocab=",
        ("slice(12)", "slice(12), text_vocab=words().vocab"),
    ),
}

PREDICTIONS = {
    "a loader for predict": Slip(
        "learn = vision(); dl = learn.dls.test_dl(files); learn.predict(dl)", "got a loader", "get_preds"
    ),
    "files for predict": Slip("learn, items = vision(), files; learn.predict(items)", "cannot take", "get_preds"),
    "a file that is not there": Slip(
        "vision().predict('photo.jpg')", "no file photo.jpg", "exists", ("'photo.jpg'", "files[0]")
    ),
    "a file with another ending": Slip(
        "vision().predict('digits/one/one_1.jpg')", "no file", "'digits/one/one_1.png'", ("jpg", "png")
    ),
    "an array of floats": Slip(
        "learn, item = vision(), np.random.rand(16, 16, 3); learn.predict(item)", "float64", r"\* 255"
    ),
    "an array with its channels first": Slip(
        "learn, item = vision(), np.full((3, 16, 16), 200, 'uint8'); learn.predict(item)", r"\(3, 16, 16\)", "transpose"
    ),
    "a batch of one tensor": Slip(
        "learn, item = vision(), torch.rand(1, 3, 16, 16); learn.predict(item)", "Tensor", "squeeze"
    ),
    "an RGBA image": Slip(
        "learn, item = vision(), Image.new('RGBA', (16, 16)); learn.predict(item)", "RGBA", "convert.'RGB'"
    ),
    "a grey image": Slip(
        "learn, item = vision(), Image.open(files[0]).copy(); learn.predict(item)", "mode L", "convert.'RGB'"
    ),
    "an image that is only opened": Slip(
        "vision().predict(Image.open(files[0]))", "has not read", "PILImage.create", ("Image.open", "PILImage.create")
    ),
    "one row of ratings": Slip(
        "learn = collab(); learn.get_preds(dl=learn.dls.test_dl(ratings[:1]))",
        "single row",
        "reorder=False",
        ("]))", "]), reorder=False)"),
    ),
    "an image of another size": Slip(
        "vision().predict(Image.new('RGB', (40, 40)))", r"\(40, 40\)", "size", ("40, 40", "16, 16")
    ),
    "an open file": Slip(
        "vision().predict(io.BytesIO(files[0].read_bytes()))",
        "from a BytesIO",
        "PILImage.create",
        ("io.BytesIO", "PILImage.create"),
    ),
    "test files in the wrong folder": Slip(
        "learn = vision(); learn.get_preds(dl=learn.dls.test_dl([Path('test', f) for f in files]))",
        "no file test/digits",
        "name is built",
        ("'test', f", "f"),
    ),
    "more outputs than classes": Slip(
        "learn = Learner(images(), simple_cnn(9)); learn.model[3].bias.data[-1] = 99; learn.predict(files[0])",
        r"more outputs.*\(3\)",
        "3 outputs",
        ("(9)", "(3)"),
    ),
    "a row that has its target": Slip(
        "learn, row = tabular('hue'), wine.iloc[0]; learn.predict(row)", "still has its target", "row.drop"
    ),
    "a row that was turned into a table": Slip(
        "learn = tabular(); learn.get_preds(dl=learn.dls.test_dl(wine.iloc[0].to_frame().T))",
        "Python objects",
        r"astype\(float\)",
        (".T)", ".T.astype({'ash': float}))"),
    ),
    "a table for predict": Slip("tabular().predict(wine[:1])", "got a DataFrame", r"iloc\[0\]", ("[:1]", ".iloc[0]")),
    "a dictionary for predict": Slip(
        "tabular().predict(dict(ash=2.0, colour='dark'))",
        "got a dict",
        "pd.Series",
        ("(dict(ash=2.0, colour='dark')", "(pd.Series(dict(ash=2.0, colour='dark'))"),
    ),
    "a gap in a column that had none": Slip(
        "learn, train_df, df = tabular(), wine, wine[:5].assign(ash=np.nan); learn.dls.test_dl(df)",
        "'ash' has a missing value",
        "fillna",
        then="learn.get_preds(dl=learn.dls.test_dl(df))",
    ),
    "new rows that lack a column": Slip(
        "tabular().dls.test_dl(wine.drop(columns='ash'))",
        "called 'ash'",
        "a column 'ash'",
        (".drop(columns='ash')", ""),
    ),
    "new rows with a column renamed": Slip(
        "tabular().dls.test_dl(wine.rename(columns={'ash': 'Ash'}))",
        "called 'ash'",
        "'Ash': 'ash'",
        ("})", "}).rename(columns={'Ash': 'ash'})"),
    ),
    "numbers that arrive as text": Slip(
        "learn, df = tabular(), wine.astype(str); learn.dls.test_dl(df)",
        "'ash' holds",
        "to_numeric",
        then="learn.dls.test_dl(df)",
    ),
    "a row for a model of ratings": Slip(
        "learn, df = collab(), ratings[:1]; learn.predict(df.iloc[0])", "as a DataFrame", "get_preds"
    ),
    "new texts in another column": Slip(
        "texts().test_dl(reviews)",
        "called 'text'",
        "a column 'text'",
        ("reviews", "reviews.rename(columns={'review': 'text'})"),
    ),
}

SLIPS = {"loaders": LOADERS, "learners": LEARNERS, "results": RESULTS, "files": FILES, "predictions": PREDICTIONS}
